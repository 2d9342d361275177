"""Which processes are the ranks of a job."""
