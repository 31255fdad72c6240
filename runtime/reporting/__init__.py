"""Says what happened."""
