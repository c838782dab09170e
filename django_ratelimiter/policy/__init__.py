"""What the project declared: options, limits, rules, and the registry of limited views."""
