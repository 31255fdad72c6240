"""Judges whether a wheel fits this machine."""
