"""Files, processes and the host program. Nothing here imports torch."""
