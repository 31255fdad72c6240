"""Which of its candidate tiles each Triton kernel uses, where this card has timed them.

Candidates differ only in warps and stages, so all give the same bits. A pick holds for calls with
no mask and the commonest head_dim, which are those that were timed and are shipped.
"""

CANDIDATES = 3
HEAD_DIM = 128
UNTIMED_ARCH = 90  # its tiles were measured on the real chip

# By the kernel's job, such as "int8 fp16", and the index of the device.
picks: dict[tuple[str, int], int] = {}
