"""The stages of a benchmark run, and its result."""
