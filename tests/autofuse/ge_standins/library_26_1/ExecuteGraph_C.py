"""The newer library: it expects GE to be running."""

from standin_device import execute_graph

__all__ = ["execute_graph"]
