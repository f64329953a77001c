"""Modules that map tensors to tensors. They know nothing of environments or learning."""
