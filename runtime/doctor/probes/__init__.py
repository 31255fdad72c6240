"""Finds out what this machine has, and what of it loads."""
