"""Hooks on ComfyUI."""
