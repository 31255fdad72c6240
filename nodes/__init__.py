"""The ComfyUI nodes and HTTP routes. Their logic lives in `runtime`."""

from ..runtime import api, lifecycle
from . import routes
from .benchmark import AttentionBenchmark
from .capture import AttentionTrialCapture
from .compare import AttentionCompare
from .diagnostics import AttentionDiagnostics
from .selector import AttentionBackendSelect

CLASSES = {
    node.__name__: node
    for node in (
        AttentionBackendSelect,
        AttentionDiagnostics,
        AttentionBenchmark,
        AttentionCompare,
        AttentionTrialCapture,
    )
}
TITLES = {name: node.define_schema().display_name for name, node in CLASSES.items()}


def start() -> None:
    lifecycle.start(api.current().hooks)
    routes.register()
