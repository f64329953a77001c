"""What acts. Nothing here imports Lightning."""
