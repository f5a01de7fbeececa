"""Builds tables, statistics and figures from run directories and score files."""
