"""Every use of a private name of Lightning, each with its reason."""
