"""Ends a run with one line on what was skipped, since a skipped test proves nothing."""

from collections import Counter

NO_GPU = "an NVIDIA GPU (run tests/gpu on a machine that has one)"
NO_HOST = "ComfyUI (scripts/run.py test clones it, or says why it cannot; or set COMFYUI_PATH)"
NO_PEERS = (
    "other packs (clone those in tests/support/peers.py under ~/.cache/attention-router/peers/)"
)
NO_BROWSER = "Chromium (install it, or set CHROMIUM)"
NO_WINE = "Wine and Windows programs (install wine, then run .ci/windows-binaries)"
NO_XFORMERS = "a copy of xformers (run the tests with scripts/run.py test)"
NO_BACKEND = "more attention libraries, on a GPU that they support (install those that -rs names)"
NO_PACKAGE = "more Python packages (run the tests with scripts/run.py test)"
_NEEDS = (NO_GPU, NO_HOST, NO_PEERS, NO_BROWSER, NO_WINE, NO_XFORMERS)


def _cause(reason):
    need = next((need for need in _NEEDS if need in reason), reason.partition("it needs ")[2])
    if "could not import" in reason:
        need = NO_PACKAGE
    return (
        f"need {need}" if need else "do not apply to this torch, Triton, GPU or ComfyUI (see -rs)"
    )


def summary(reasons):
    causes = Counter(map(_cause, reasons)).most_common()
    return f"Skipped {len(reasons)} tests: " + "; ".join(f"{n} {why}" for why, n in causes) + "."


def pytest_unconfigure(config):
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if reporter and not hasattr(config, "workerinput") and "skipped" in reporter.stats:
        reporter.write_line(summary([report.longrepr[-1] for report in reporter.stats["skipped"]]))
