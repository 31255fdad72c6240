"""Renders one workflow under several settings, and measures how close each comes to exact."""
