"""Devices as the host sees them: discovery, health and the lock."""
