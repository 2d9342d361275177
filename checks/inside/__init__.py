"""Files that probes run in a child process. Each stands alone, on Python 3.7+."""
