"""Builds the report of what ran and why, and renders it for the page and the terminal."""
