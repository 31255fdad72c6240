"""Names that saved workflows and settings depend on. The lists are the same on every machine."""

BACKENDS = (
    "auto",
    "sdpa",
    "sage",
    "comfy",
    "fastest",
    "triton",
    "kitchen",
    "flash",
    "xformers",
    "cudnn",
    "cudnn_fp16",
    "sage3",
    "sage_fp16_cuda",
    "sage_fp16_triton",
    "sage_fp8",
)
ON_UNSUPPORTED = ("fallback", "error")
PRECISIONS = ("balanced", "exact")
SELECTOR_ID = "AttentionBackendSelect"
VERSION = "1.0.0"
