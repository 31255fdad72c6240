"""Chooses the candidates for a call."""
