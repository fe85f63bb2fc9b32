"""Views of a result: terminal, xlsx, HTML and Markdown."""
