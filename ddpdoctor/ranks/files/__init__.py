"""From what a job left in files and logs to the state of each rank."""
