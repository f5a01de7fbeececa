"""What is done with a trained policy: exports, other environments, and figures of model rollouts."""
