"""Datadumps, GE graphs and the replay of fused operators."""
