"""The script that installs Triton and SageAttention. The user runs it, not the pack."""
