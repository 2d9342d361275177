"""Reports that were saved: their schema, reading them, comparing them."""
