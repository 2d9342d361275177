"""Real ranks in child processes."""
