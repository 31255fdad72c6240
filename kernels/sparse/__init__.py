"""The parts of sparse attention that are in plain torch."""
