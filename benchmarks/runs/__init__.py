"""One run: its directory, training process, provenance and migrations."""
