"""Optional integrations. Importing one needs the package that it integrates."""
