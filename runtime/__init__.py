"""Routing, guarding and reporting. Importing this package needs no torch."""
