"""The backends, and what they share. Importing this package or its registry needs no torch."""
