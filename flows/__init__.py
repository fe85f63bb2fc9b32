"""Prefect flows: only the order of the tasks."""
