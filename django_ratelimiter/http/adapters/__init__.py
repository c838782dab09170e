"""Adapters, which fit the life cycle of a limited call to Django, DRF and Ninja."""
