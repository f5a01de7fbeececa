"""Launchers, which run a suite's training processes locally or on Slurm."""
