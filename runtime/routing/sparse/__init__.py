"""Decides and runs `sparse`."""
