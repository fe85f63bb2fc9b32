"""The replay only imports torch, and the real one takes seconds."""
