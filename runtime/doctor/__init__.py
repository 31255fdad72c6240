"""Toolchain checks. They need only the standard library and `packaging`, not a working torch."""
