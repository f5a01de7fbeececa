"""Errors, seeding, profiling, atomic writes and child processes. Imports no other Roundtrip package."""
