"""Hooks on torch and Triton."""
