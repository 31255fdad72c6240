"""Tries Triton, and looks at what it needs: a ptxas, a compiler, a cache and the right torch."""
