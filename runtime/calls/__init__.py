"""Describes a call, makes sample calls, and measures results."""
