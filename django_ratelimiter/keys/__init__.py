"""Key construction: templates, request values, bodies, IP addresses and phone numbers."""
