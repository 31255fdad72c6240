"""Picks a kernel where the request leaves that to the router: `auto`, `fastest` and `sparse`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...kernels.contract import HALF, Kernel, describe_values
from ...kernels.sparse.budget import LEAST_KEEP
from ...messages.message import Message, Text, say
from . import stock
from .autotune import timings
from .planner import Planner
from .request import SDPA, Candidate, Request, Route, SparseRoute, about, chosen
from .sparse import costs

SPARSE = "sparse"
# auto
HEAD_DIMS = (64, 96, 128)
IN_PLACE_OF_SAGE = ("kitchen", "int8")  # the quickest of these that takes a call gets it
OUTRUNS_SAGE = 1.1  # how many times as fast one must be to take a call that Sage could run
# fastest
FEWEST_BITS = 8
TIE = 1.02
GUARD_MS = 0.005  # what the guard adds to a call beyond the part that is timed
UNMASK_FROM_FLOPS = 5e10  # below this, waiting to read the mask costs more than it can gain
SLOWED_BY_MASKS = ("sdpa", "cudnn")  # a mask rules out the quickest kernel of each
# never_slower
ALLOWANCE = 1.05
OWN_EXACT_KERNELS = ("triton",)
# sparse
MOST_KEEP = 0.75
WORTHWHILE = 0.9  # of the dense route's time
UNTIMED_MS = 1e6  # so long that fixed costs do not count

Times = Mapping[Candidate, float]


def entrants(kernels: Iterable[Kernel], exact: bool = False) -> list[Kernel]:
    """Returns the kernels that `fastest` would time, if they take the call."""
    return [k for k in kernels if k.is_timed and k.bits >= FEWEST_BITS and not (exact and k.lossy)]


def _slower(ruled: Candidate, best: Candidate, times: Times) -> Message:
    ratio = times[ruled] / times[best]
    reason = say("route.slower", backend=ruled.as_text(), times=ratio, best=best.as_text())
    return about("never_slower", reason)


def _keeps_up(ruled: Candidate, mark: Candidate, times: Times) -> bool:
    pays = ruled == SDPA or times[ruled] < times[SDPA]
    return pays and times[ruled] <= times[mark] * ALLOWANCE


class _SparseKernel(NamedTuple):
    """A sparse kernel that takes the call, and the dense kernel that is timed in its place."""

    costs: costs.Costs
    candidate: Candidate
    twin: Candidate


class Ranking:
    """Ranks the kernels for one request, by the planner's refusals and times."""

    def __init__(self, request: Request, planner: Planner) -> None:
        self.request, self.planner = request, planner
        self.signature, self.settings = planner.signature, planner.settings
        self._is_worth_timing = self.signature.flops >= timings.SMALLEST_TIMED_FLOPS

    def _is_lossy(self, candidate: Candidate) -> bool:
        kernel = self.planner.kernels.get(candidate.kernel)
        return bool(kernel and kernel.lossy)

    def known_refusals(self, candidate: Candidate) -> list[Text]:
        """Returns the reasons against a candidate that need no self-test."""
        reasons = self.planner.known_refusals(candidate)
        if self.request.exact_because and self._is_lossy(candidate):
            return [self.request.exact_because, *reasons]
        return reasons

    def refusals(self, candidate: Candidate) -> list[Text]:
        """Returns every reason against a candidate. It is self-tested only if there is no other."""
        return self.known_refusals(candidate) or self.planner.refusals(candidate)

    def _usable(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        hopeful = [each for each in candidates if not self.known_refusals(each)]
        self.planner.self_test(hopeful)  # all at once, so that one child process can run them
        return [each for each in hopeful if not self.refusals(each)]

    def variants_of(self, candidate: Candidate) -> list[Candidate]:
        """Returns the candidates that it stands for. Most stand only for themselves."""
        kernels = self.planner.kernels
        names = kernels[candidate.kernel].variants if candidate.kernel in kernels else ()
        return [candidate._replace(kernel=name) for name in names if name in kernels] or [candidate]

    def quickest_variant(self, candidates: Sequence[Candidate]) -> Candidate | None:
        """Returns the quickest that takes the call. The earlier wins a tie, or if none is timed."""
        if not self._is_worth_timing:
            return next((each for each in candidates if not self.refusals(each)), None)
        working = self._usable(candidates)
        times = self.planner.times(working) if len(working) > 1 else {}
        if not working or any(each not in times for each in working):
            return next(iter(working), None)
        best = min(times[each] for each in working)
        return next(each for each in working if times[each] <= best * TIE)

    def _quickest(self, measured: Times) -> Candidate:
        """Returns the quickest. Ties go to the more exact backend, and then to torch's own."""
        times = {each: ms if each == SDPA else ms + GUARD_MS for each, ms in measured.items()}

        def preference(each: Candidate) -> tuple[int, bool, float]:
            return -self.planner.kernels.get(each.kernel, Kernel).bits, each != SDPA, times[each]

        best = min(times.values())
        return min((each for each in times if times[each] <= best * TIE), key=preference)

    # auto

    def auto(self) -> Route:
        """Routes long calls that suit it to Sage or a kernel of its kind, and others to torch."""
        request, signature = self.request, self.signature
        if reasons := self.reasons_to_stay_exact():
            return request.route(SDPA, *(about("sage", text) for text in reasons))
        dtype, width = signature.dtype, signature.head_dim
        for candidate in self._eight_bit_candidates():
            if against := self.refusals(candidate):
                reasons += (about(candidate.kernel, text) for text in against)
            elif candidate.kernel == "sage":
                suits = say("route.suits_sage", dtype=dtype, head_dim=width)
                return self._quicker_than(candidate) or request.route(candidate, suits)
            else:
                suits = say("route.suits_8_bit", dtype=dtype, head_dim=width)
                return request.route(candidate, *reasons, suits)
        return request.route(SDPA, *reasons or [say("route.no_8_bit")])

    def reasons_to_stay_exact(self) -> list[Text]:
        """Returns why `auto` keeps the call exact, whatever is installed."""
        signature, least = self.signature, self.settings.sage_min_tokens
        if signature.irregular:
            return list(signature.irregular)
        reasons = [self.request.exact_because]
        if signature.dtype not in HALF:
            reasons.append(say("refusal.dtype", dtype=signature.dtype, allowed=HALF))
        if signature.head_dim not in HEAD_DIMS:
            allowed = describe_values(HEAD_DIMS)
            reasons.append(say("refusal.head_dim", head_dim=signature.head_dim, allowed=allowed))
        for axis, length in (("q_len", signature.q_len), ("kv_len", signature.kv_len)):
            if length < least:
                reasons.append(say("route.under_sage_min", axis=axis, length=length, least=least))
        if signature.causal:
            reasons.append(say("exact.causal"))
        return list(filter(None, reasons))

    def _in_place_of_sage(self) -> list[list[Candidate]]:
        names = (name for name in IN_PLACE_OF_SAGE if name in self.planner.kernels)
        return [self.variants_of(Candidate(name, bool(self.signature.mask))) for name in names]

    def _eight_bit_candidates(self) -> Iterator[Candidate]:
        """Yields them lazily, so that nothing is tested for a call that Sage takes.

        Each drops the mask, and so leaves a mask that does more than hide keys to an exact kernel.
        """
        if "sage" in self.planner.kernels:
            yield Candidate("sage", bool(self.signature.mask))
        families = self._in_place_of_sage()
        best = self.quickest_variant([each for family in families for each in family])
        # Where none takes the call, one of each family says why.
        yield from [best] if best else [family[0] for family in families]

    def _quicker_than(self, sage: Candidate) -> Route | None:
        """Routes to an 8-bit kernel that outruns Sage."""
        others = [each for family in self._in_place_of_sage() for each in family]
        if not (others and self.settings.never_slower and self._is_worth_timing):
            return None
        rivals = self._usable(others)
        times = self.planner.times([sage, *rivals])
        best = self.quickest_variant([each for each in rivals if each in times])
        if best is None or times.get(sage, 0) <= times[best] * OUTRUNS_SAGE:
            return None
        return self.request.route(best, _slower(sage, best, times))

    # fastest

    def fastest(self, as_fallback: bool = False) -> Route:
        """Routes to whatever measured quickest. A fallback is exact, and takes any mask."""
        request, signature, planner = self.request, self.signature, self.planner
        candidates = [Candidate(k.name) for k in entrants(planner.kernels.values(), as_fallback)]
        may_unmask = signature.flops >= UNMASK_FROM_FLOPS and not (
            signature.irregular or as_fallback
        )
        if signature.mask and may_unmask:
            candidates += [
                each._replace(drops_mask=True)
                for each in (SDPA, *candidates)
                if each.kernel in SLOWED_BY_MASKS or not planner.takes_mask(each.kernel)
            ]
        if not (candidates := self._usable(candidates)):
            return request.route(SDPA, *(signature.irregular or [say("route.no_rival")]))
        times = planner.times(candidates)
        if SDPA not in times:
            return replace(request.route(SDPA, planner.cannot_time), is_untimed=True)
        best, reason = self._quickest(times), say("route.fastest")
        if best != SDPA:
            reason = say("route.fastest_by", times=times[SDPA] / times[best])
        untimed = [about(x.as_text(), planner.cannot_time) for x in candidates if x not in times]
        return request.route(best, reason, *filter(None, [request.exact_because]), *untimed)

    def exact_fallback(self) -> Route:
        """Routes to the quickest exact kernel, for the calls that a lossy one turns down."""
        if self.request.backend == "fastest":
            return self.fastest(as_fallback=True)
        return self.never_slower(self.request.route(SDPA))

    # never_slower

    def never_slower(self, route: Route) -> Route:
        """Returns the route, or an exact one where it would be slower than stock ComfyUI."""
        request, signature, planner = self.request, self.signature, self.planner
        if not self.settings.never_slower or route.untouched:
            return route
        # Where a pack calls Sage for one token, the guards would cost more than the attention.
        is_called = request.caller.library and not request.explicit
        if is_called and signature.q_len == 1 and self._is_lossy(route.candidate):
            return request.route(SDPA, about(route.backend, say("route.one_query")))
        if not self._must_keep_up(route):
            return route
        ruled = SDPA if route.backend == "comfy" else route.candidate
        if not self._is_worth_timing:
            too_small = about(route.backend, say("route.too_small"))
            return route if ruled == SDPA else request.route(SDPA, too_small)
        stocks = stock.backend_for(signature, request.caller, planner.state.host)
        if ruled == SDPA and stocks == "sdpa":
            return route
        if quicker := self._quicker_exact(route, ruled, self._if_usable(stocks)):
            return quicker
        # Inside ComfyUI's own function, nothing would show that the caller is a text encoder.
        candidate = ruled if request.caller.kind == "text encoder" else route.candidate
        untimed = [about("never_slower", planner.cannot_time)] if planner.cannot_time else []
        return request.route(candidate, *route.reasons, *untimed)

    def _must_keep_up(self, route: Route) -> bool:
        request, signature = self.request, self.signature
        if not signature.device.is_nvidia or signature.irregular or signature.dropout:
            return False
        if own := route.function:  # ComfyUI's own function has lost cuDNN too, if it calls torch
            return (own.owner, own.runs) == ("comfy", "sdpa") and not own.only_because
        if route.backend != "sdpa":
            return request.backend == "auto"  # a kernel that the user named runs at any speed
        if request.backend == "sdpa":
            return request.by_flag
        return request.backend not in ("fastest", SPARSE) and not request.must_run_as_asked

    def _if_usable(self, stocks: str) -> Candidate | None:
        """Returns stock's backend as a candidate, unless it is not even to be timed."""
        # cuDNN fails on masked grouped heads, and stalls on each new length.
        is_masked_group = self.signature.grouped and self.signature.mask
        is_text = self.request.caller.kind == "text encoder"
        if stocks == "cudnn" and (is_masked_group or is_text or self.planner.lengths_are_growing):
            return None
        return Candidate(stocks) if stocks and not self.refusals(Candidate(stocks)) else None

    def _quicker_exact(
        self, route: Route, ruled: Candidate, stocks: Candidate | None
    ) -> Route | None:
        """Routes to an exact kernel that keeps up with stock, where the rule's does not."""
        rivals = [ruled, stocks] if stocks else [ruled]
        times = self.planner.times(rivals)
        if any(each not in times for each in (SDPA, *rivals)):
            return None
        if stocks and _keeps_up(ruled, stocks, times):
            return None
        exact = [SDPA, *self._usable(map(Candidate, OWN_EXACT_KERNELS))]
        times = {**times, **self.planner.times([*rivals, *exact])}
        best = self._quickest({each: times[each] for each in exact if each in times})
        if stocks is None:  # its time is unknown, so the quickest exact kernel sets the mark
            if best == ruled or _keeps_up(ruled, best, times):
                return None
        elif times[best] > times[stocks] * ALLOWANCE:
            best = stocks
        why_exact = route.reasons if ruled == SDPA else ()
        return self.request.route(best, *why_exact, _slower(ruled, best, times))

    # sparse

    def sparse(self) -> Route:
        """Routes long calls to the quicker sparse kernel, and the others as `auto` does.

        Video models make short calls too, so on_unsupported=error lets those pass, unless no call
        could be sparse on this machine.
        """
        request, signature = self.request, self.signature
        # What an update would mend comes first.
        lacking = [self.planner.lacking(each.backend) for each in reversed(self._sparse_costs())]
        if all(lacking) and not request.exact_because:
            return self._dense(dict.fromkeys(text for texts in lacking for text in texts))
        if reasons := self._reasons_to_stay_dense():
            return self._dense(reasons, by_design=True)
        if signature.capturing:
            return self._dense([say("sparse.in_capture")])
        kernels, reasons = self._sparse_kernels()
        if not kernels:
            return self._dense(reasons)
        tokens = min(signature.q_len, signature.kv_len)
        kernel = self._quickest_sparse(kernels, tokens)
        most = 1.0 if request.sparse.keep else self._most_that_pays(kernel, tokens)
        if most < LEAST_KEEP:
            return self._dense([say("sparse.no_gain")], by_design=True)
        terms = SparseRoute(kernel.twin.kernel, most, kernel.costs.usual_keep)
        route = request.route(kernel.candidate, chosen(SPARSE))
        return replace(route, sparse=terms, is_as_asked=True)

    def _dense(self, reasons: Iterable[Text] = (), by_design: bool = False) -> Route:
        ranking = Ranking(self.request.as_dense(self.settings), self.planner)
        route = ranking.never_slower(ranking.auto()).after(*(about(SPARSE, x) for x in reasons))
        return replace(route, requested=SPARSE, is_as_asked=by_design)

    def _reasons_to_stay_dense(self) -> list[Text]:
        reasons, least = [self.request.exact_because], self.settings.sparse_min_tokens
        if self.request.caller.limit == "handed back":  # an override may need it dense
            reasons.append(say("sparse.handed_back"))
        for axis, length in (("q_len", self.signature.q_len), ("kv_len", self.signature.kv_len)):
            if length < least:
                reasons.append(say("sparse.too_short", axis=axis, length=length, least=least))
        return list(filter(None, reasons))

    def _sparse_costs(self) -> Sequence[costs.Costs]:
        known = [each for each in costs.KERNELS if each.backend in self.planner.kernels]
        return known or costs.KERNELS[:1]

    def _sparse_kernels(self) -> tuple[list[_SparseKernel], list[Text]]:
        """Returns those that take the call, and why the first that this machine has does not."""
        kernels, reasons = [], list[Text]()
        for each in self._sparse_costs():
            candidate = Candidate(each.backend, drops_mask=bool(self.signature.mask))
            twins = self.variants_of(candidate._replace(kernel=each.twin))
            against = self.refusals(candidate)
            if not against and (twin := self.quickest_variant(twins)):
                kernels.append(_SparseKernel(each, candidate, twin))
            elif not reasons or self.planner.lacking(self._sparse_costs()[0].backend):
                reasons = against or [say("sparse.no_variant", backend=each.twin)]
        return kernels, reasons

    def _quickest_sparse(self, kernels: list[_SparseKernel], tokens: int) -> _SparseKernel:
        """Ranks them by their twins: a sample of a few heads would overrate the launches."""
        times = self.planner.times([each.twin for each in kernels]) if len(kernels) > 1 else {}
        if any(each.twin not in times for each in kernels):
            return kernels[0]
        return min(
            kernels, key=lambda x: x.costs.milliseconds(x.costs.usual_keep, tokens, times[x.twin])
        )

    def _most_that_pays(self, kernel: _SparseKernel, tokens: int) -> float:
        """Returns the largest share of the blocks at which it still beats the dense route."""
        if not self.settings.never_slower:
            return MOST_KEEP
        twin, dense = kernel.twin, self._dense().candidate
        times = self.planner.times([twin, dense])
        if not {twin, dense} <= times.keys():
            times = dict.fromkeys((twin, dense), UNTIMED_MS)
        most = kernel.costs.keep_within(WORTHWHILE * times[dense], tokens, times[twin])
        return min(MOST_KEEP, most)
