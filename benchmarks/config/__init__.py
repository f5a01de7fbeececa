"""Command-line parsing, config loading, presets, suites and the LightningCLI."""
