"""An optional app with one admin page, for statistics, counter lookup and controls."""
