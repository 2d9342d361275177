"""Where the samples of a running rank come from."""
