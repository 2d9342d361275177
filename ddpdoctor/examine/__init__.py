"""Runs the probes and checks, and concludes."""
