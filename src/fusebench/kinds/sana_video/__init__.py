"""diffusers' Sana-Video transformer."""
