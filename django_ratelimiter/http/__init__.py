"""Enforcement of limits on HTTP requests, and the responses and headers that result."""
