from django.conf import settings
from django.contrib.auth.models import User
from django.core.management import BaseCommand, call_command


class Command(BaseCommand):
    help = "Create the databases, and the user alice with the password wonderland."

    def handle(self, *args, **options):
        call_command("migrate", verbosity=0)
        if not settings.REDIS_URL:
            call_command("migrate", "ratelimiter_database", database="limiter", verbosity=0)
        if not User.objects.filter(username="alice").exists():
            User.objects.create_superuser("alice", password="wonderland")
