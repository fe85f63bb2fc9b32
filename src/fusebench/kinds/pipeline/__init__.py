"""A diffusers pipeline."""
