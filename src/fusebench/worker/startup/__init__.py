"""Hooks for a worker, and for every Python that a side starts: this folder goes on their PYTHONPATH.

They run under the program's own Python, which may be as old as 3.7, and import nothing of ours. Each import
would add to a command's wall time, so pathlib and typing are left out.
"""

import os

FOLDER = os.path.dirname(os.path.abspath(__file__))
