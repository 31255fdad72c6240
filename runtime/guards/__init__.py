"""Trusts no kernel: self-tests, checks on real data, and demotions."""
