"""Many runs: grids, executors, tuning, statistics and figures."""
