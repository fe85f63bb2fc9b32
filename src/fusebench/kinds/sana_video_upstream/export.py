"""Writes the same files for the tutorial as the built-in Sana-Video does."""

from fusebench.kinds.sana_video.export import write as write
