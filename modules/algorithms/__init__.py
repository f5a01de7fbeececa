"""One module or package per method."""
