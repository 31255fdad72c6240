"""Patches of torch and of attention libraries, and the helper that makes every patch."""
