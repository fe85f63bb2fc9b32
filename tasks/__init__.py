"""Prefect tasks: each a thin call into the library."""
