"""The only code that patches anything: one file for each thing patched, each with its undo."""
