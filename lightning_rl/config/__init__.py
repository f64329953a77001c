"""Reading, merging, checking and trusting settings."""
