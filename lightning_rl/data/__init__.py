"""The data module, and the streams of batches that it gives to Lightning."""
