"""What a run records: its tables, loggers, progress bar and origin."""
