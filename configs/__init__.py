"""Suites, method presets and task settings, as YAML."""
