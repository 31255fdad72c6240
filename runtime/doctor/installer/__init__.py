"""The script that installs SageAttention. The user runs it, not the pack."""
