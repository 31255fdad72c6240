"""Annotations for a kernel's multiples of ALIGNMENT, which let it load 16 bytes at a time."""


class int32(int):
    pass


class int64(int):
    pass
