"""Profiler output read into one set of tables, explained and compared."""
