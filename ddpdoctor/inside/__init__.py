"""Files that run inside the examined interpreter: Python 3.7+, the standard library and torch only."""
