"""One adapter for each backend."""
