"""Hyperparameter search: the search space, the trials, their sampling, pruning and ranking."""
