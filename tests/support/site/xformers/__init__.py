"""Stands in for xformers, with its signatures."""
