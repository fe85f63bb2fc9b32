"""Pydantic models of every job's settings, and their loading from YAML."""
