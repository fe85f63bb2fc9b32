"""What the finding halves share: ways to watch a real step, and to try a change on it."""
