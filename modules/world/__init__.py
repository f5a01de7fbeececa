"""State-based world models, and the rollouts, planners and diagnostics that use them."""
