"""Profiles of single custom kernels."""
