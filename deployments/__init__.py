"""Schedules, and examples of how fusebench is run unattended."""
