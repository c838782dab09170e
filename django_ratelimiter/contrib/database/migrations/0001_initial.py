from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Entry",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "hashed_key",
                        "name",
                        blank=True,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("hashed_key", models.CharField(max_length=500)),
                ("name", models.CharField(max_length=100)),
                ("value", models.BinaryField()),
                ("expires_at_ms", models.BigIntegerField(db_index=True)),
            ],
            options={
                "db_table": "ratelimiter_entry",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Usage",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "hashed_key",
                        "counter_name",
                        "end_ms",
                        blank=True,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("hashed_key", models.CharField(max_length=500)),
                ("counter_name", models.CharField(max_length=100)),
                ("end_ms", models.BigIntegerField(db_index=True)),
                ("start_ms", models.BigIntegerField()),
                ("first_used_at_ms", models.BigIntegerField()),
                ("used", models.BigIntegerField()),
            ],
            options={
                "db_table": "ratelimiter_usage",
                "default_permissions": (),
            },
        ),
    ]
