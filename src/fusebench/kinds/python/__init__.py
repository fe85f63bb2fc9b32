"""A user's own function."""
