"""The agent base classes, optimization, schedules and the DDP strategy."""
