"""Profiling a block of code in the caller's own process."""
