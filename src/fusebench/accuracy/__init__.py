"""Comparison of tensors."""
