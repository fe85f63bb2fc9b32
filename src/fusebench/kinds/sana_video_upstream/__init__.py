"""Sana-Video as NVlabs/Sana implements it."""
