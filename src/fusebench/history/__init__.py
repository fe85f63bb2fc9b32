"""The index of stored runs, trends and regressions."""
