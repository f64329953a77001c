"""The gradient step, schedules, target networks and the compiled fast path."""
