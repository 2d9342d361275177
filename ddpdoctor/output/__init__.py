"""Reports for terminals, programs and bug trackers."""
