"""Value types, rates and algorithms. Nothing here depends on HTTP or on settings."""
