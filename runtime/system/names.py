"""Names that saved workflows and settings depend on. The lists are the same on every machine."""

from ...kernels.registry import ADAPTERS, UNNAMED

_ALL = dict.fromkeys(("auto", "sdpa", "sage", "comfy", "fastest", *ADAPTERS))
BACKENDS = tuple(name for name in _ALL if name not in UNNAMED)
ON_UNSUPPORTED = ("fallback", "error")
PRECISIONS = ("balanced", "exact")
SELECTOR_ID = "AttentionBackendSelect"
SELECTOR_TITLE = "Attention Backend Select"
COMPARE_ID, CAPTURE_ID = "AttentionCompare", "AttentionTrialCapture"
REPORTING_IDS = ("AttentionDiagnostics", "AttentionBenchmark")
VERSION = "1.0.0"
