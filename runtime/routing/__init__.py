"""Chooses a backend for each call, and remembers what ran."""
