"""Turns what was found into findings, each with its fix."""
