"""Unattended operation: schedules, suites and report links."""
