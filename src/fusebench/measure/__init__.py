"""Starting workers, taking turns, statistics and the verdict."""
