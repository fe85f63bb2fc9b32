"""A model and its calls, as a program held them in memory."""
