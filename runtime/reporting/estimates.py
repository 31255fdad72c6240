"""Estimates what a run's attention took, and would take on other backends, from measured times."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ...kernels.signature import Signature
from ...messages.message import Message, say
from ..calls.caller import Function
from ..routing import ranking, stock
from ..routing.ledger.rows import Row
from ..routing.ledger.run import Run, Status
from ..routing.request import Candidate, flag_governs
from ..routing.router import Router

LEAST_COVERED = 0.8  # of the arithmetic by timed calls, and of their time by those with a rival's
ABOUT_EQUAL = 0.05


@dataclass(frozen=True)
class Times:
    """A run's times in seconds, each None where too little was measured to say."""

    run: float | None
    attention: float | None
    stock: float | None
    untimed_calls: int


class Estimates:
    """Prices a run's rows on the backends that ran them, and on those that were timed."""

    def __init__(self, router: Router, rows: list[Row], run_seconds: float | None) -> None:
        self._router, self.rows, self.run_seconds = router, rows, run_seconds
        alike: dict[Signature, list[Row]] = defaultdict(list)
        for row in rows:
            alike[row.signature].append(row)
        self._prices = {row: self._prices_of(row, alike[row.signature]) for row in rows}

    def _prices_of(self, row: Row, alike: list[Row]) -> dict[Candidate, float]:
        """Seconds a call. Where calls were timed as they ran, the stored times give only ratios."""
        if row.signature.irregular:
            return {}
        stored = self._router.timings.best_known(row.signature)
        prices = {candidate: ms / 1e3 for candidate, ms in stored.items()}
        for each in (*alike, row):  # its own time has the last word
            if usual := each.meter.usual_seconds():
                ran = each.route.candidate
                if ran in stored:
                    prices |= {other: usual * ms / stored[ran] for other, ms in stored.items()}
                prices[ran] = usual
        return prices

    def extra_on(self, candidate: Candidate, row: Row) -> float | None:
        """Seconds that the row would have taken more on that candidate."""
        prices, ran = self._prices[row], row.route.candidate
        if candidate == ran:
            return 0.0
        if candidate not in prices or ran not in prices:
            return None
        as_run = prices[ran] * (row.count if row.meter.seconds() is None else row.meter.calls)
        return prices[candidate] * row.count - as_run

    def _if_it_can_run(self, backend: str, signature: Signature) -> str:
        router = self._router
        kernel = router.kernels.get(backend)
        is_there = kernel and router.self_tests.is_testable(kernel, signature.device)
        return backend if kernel and is_there and not kernel.refusals(signature) else ""

    def _stock_backend(self, row: Row) -> str:
        """Names the backend that runs what this workflow would without the pack, if one does.

        Direct calls of a library, patch nodes, preferences and launch flags all hold without it.
        """
        signature, caller, host = row.signature, row.route.caller, self._router.host
        if library := caller.library:
            return "" if library.owner == "shim" else self._if_it_can_run(library.runs, signature)
        if row.route.replaces or row.route.retries or caller.fallback.owner == "wrapper":
            return ""
        flag = host.launch_backend
        if caller.model_function:
            runs = caller.model_function.runs
        elif host.has_displaced_a_patch:
            return ""
        elif flag and flag != "sdpa" and flag_governs(flag, caller):
            # Each of ComfyUI's functions has its own way with a model that asks for precision.
            return "" if caller.model_asks_exact else self._if_it_can_run(flag, signature)
        else:
            runs = caller.fallback.runs
        if runs == "kitchen":
            return self._if_it_can_run(runs, signature)
        if not signature.device.is_nvidia or runs not in ("sdpa", "xformers"):
            return ""
        return stock.backend_for(signature, caller._replace(fallback=Function("comfy", runs)), host)

    def seconds_in(self, rows: Iterable[Row]) -> float:
        """Sums the measured time of these rows."""
        return sum(row.meter.seconds() or 0.0 for row in rows)

    def times(self) -> Times:
        """Gives the time of the run, of its attention, and of that attention on stock."""
        timed = [row for row in self.rows if row.meter.seconds() is not None]
        untimed_calls = sum(row.count for row in self.rows) - sum(row.count for row in timed)
        work, all_work = (sum(r.count * r.signature.flops for r in x) for x in (timed, self.rows))
        if not timed or work < LEAST_COVERED * all_work:
            return Times(self.run_seconds, None, None, untimed_calls)
        total = self.seconds_in(timed)
        extras = {row: self.extra_on(Candidate(self._stock_backend(row)), row) for row in timed}
        known = {row: extra for row, extra in extras.items() if extra is not None}
        is_known = self.seconds_in(known) >= LEAST_COVERED * total
        as_stock = total + sum(known.values()) if is_known else None
        return Times(self.run_seconds, total, as_stock, untimed_calls)

    def _open_to_fastest(self, row: Row) -> set[str]:
        router = self._router
        exact = row.route.exact or router.settings.precision == "exact"
        kernels = ranking.entrants(router.allowed_kernels(), exact)
        sound = (k.name for k in kernels if not router.health.ban_of(k, row.signature))
        return {"sdpa", *sound}

    def with_fastest(self, rows: Iterable[Row]) -> tuple[float, float]:
        """Gives these rows' seconds as they ran, and on the quickest measured backends."""
        as_run = at_best = 0.0
        for row in rows:
            prices, ran = self._prices[row], row.route.candidate
            if ran in prices:
                allowed = self._open_to_fastest(row)
                rivals = (x for each, x in prices.items() if each.kernel in allowed)
                as_run += row.count * prices[ran]
                at_best += row.count * min([prices[ran], *rivals])
        return as_run, at_best

    def is_benchmarked(self, row: Row) -> bool:
        return self._router.timings.is_benchmarked(row.signature)


def seconds_text(seconds: float) -> str:
    """Writes seconds with fewer decimals the more there are."""
    decimals = 0 if seconds >= 10 else 1 if seconds >= 1 else 2
    return f"{max(seconds, 0.01):,.{decimals}f}"


def _opening(*sentences: Message, note: Message | None = None) -> dict[str, list[Message]]:
    return {"lead": list(sentences), "small_print": [note] if note else []}


def _of_times(times: Times) -> dict[str, list[Message]]:
    attention, stock = times.attention, times.stock
    if attention is None:
        return _opening(say("lead.untimed"))
    seconds = seconds_text(attention)
    took = say("lead.took", seconds=seconds)
    if times.run is not None:
        took = say("lead.took_of_run", seconds=seconds, run=seconds_text(max(times.run, attention)))
    if stock is None:
        return _opening(took, note=say("lead.stock_untimed"))
    without = say("lead.stock", seconds=seconds_text(stock))
    if abs(stock - attention) <= ABOUT_EQUAL * stock:
        without = say("lead.stock_equal")
    return _opening(took, without, note=say("lead.estimates"))


def lead(run: Run, status: Status | None, times: Times) -> dict[str, list[Message]]:
    """Gives the sentences that a report opens with, and their small print."""
    node = run.label_of(run.at or "")
    if status == "running":
        return _opening(say("lead.running"))
    if status == "stopped" and run.stopped_by:
        return _opening(say("lead.stopped", node=node, selector=run.stopped_by))
    if status == "stopped":
        return _opening(say("lead.cancelled", node=node))
    if status == "failed":
        return _opening(say("lead.failed", node=node))
    if run.rows():
        return _of_times(times)
    if run.including_cached().rows:
        return _opening(say("lead.all_cached"), note=say("lead.change_an_input"))
    if run.only_asks() or not run.nodes:
        return _opening(say("lead.none_yet"), note=say("lead.run_your_own"))
    # A node asks for this report, and others have yet to run.
    is_early = run.status == "running" and any(x.state == "not run" for x in run.nodes.values())
    return _opening(say("lead.none_in_run"), note=say("lead.wire_after") if is_early else None)
