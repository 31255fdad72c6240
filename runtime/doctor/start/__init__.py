"""Traces a failed start of ComfyUI, or of a pack in it, to its cause."""
