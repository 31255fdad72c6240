"""All that the pack knows of ComfyUI: its names, its attention, and its execution of prompts."""
