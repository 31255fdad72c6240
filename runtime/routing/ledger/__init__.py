"""Records what ran."""
