"""One acquisition of permits, and the policies around the store that it passes through."""
