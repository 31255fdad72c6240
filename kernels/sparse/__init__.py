"""The parts of sparse attention that need no Triton."""
