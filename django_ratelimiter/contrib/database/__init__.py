"""The database store: exact counters, and the history of quotas, on PostgreSQL or SQLite."""
