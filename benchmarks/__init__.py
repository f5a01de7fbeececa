"""What users run. Importing it is cheap: each command loads PyTorch only once it needs it."""
