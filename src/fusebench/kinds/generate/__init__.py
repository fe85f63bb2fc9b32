"""A language model that writes text."""
