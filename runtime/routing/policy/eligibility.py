"""Looks up, for the policy, whether each candidate may have one call."""

from __future__ import annotations

from dataclasses import replace

from ....kernels.contract import Kernel, Traits
from ....kernels.signature import Signature
from ....messages.message import Text, say
from ...calls.scope import Scope
from ...guards import precompiling
from ..request import Candidate
from ..state import State
from .facts import Eligibility
from .fastest import entrants
from .lengths import lengths_in

CHANGING_LENGTHS = say("refusal.changing_lengths")


def refusals_of(kernel: Kernel, traits: Traits, signature: Signature, scope: Scope) -> list[Text]:
    """Of a kernel that has passed its self-test."""
    if reasons := kernel.refusals(signature, traits):
        return reasons
    is_spent = kernel.slow_on_new_lengths and lengths_in(scope, signature).too_many(signature)
    return [CHANGING_LENGTHS] * is_spent


class Eligibilities(dict[Candidate, Eligibility]):
    """Filled in as it is read, so that no library is imported for a call that it cannot get."""

    def __init__(self, state: State, scope: Scope, signature: Signature) -> None:
        self.state, self.safety, self.scope, self.signature = state, state.safety, scope, signature
        self.troubled: list[Kernel] = []  # their self-tests could not finish

    def __missing__(self, candidate: Candidate) -> Eligibility:
        given = self.signature.without_mask() if candidate.drops_mask else self.signature
        if candidate.kernel == "sdpa":
            found = Eligibility()
        elif candidate.kernel in self.state.kernels:
            found = self._of(self.state.kernels[candidate.kernel], given)
        else:
            found = Eligibility(refusals=(say("refusal.unknown_backend"),))
        if candidate.drops_mask and self.signature.capturing and not found.refusals:
            found = replace(found, refusals=(say("refusal.mask_in_capture"),))
        self[candidate] = found
        return found

    def _of(self, kernel: Kernel, given: Signature) -> Eligibility:
        """`given` is the call as the kernel would get it."""
        device, safety = given.device, self.safety
        is_dense_mask = given.mask_per_query or given.mask_per_head
        takes_mask = kernel.support.masks and (kernel.support.dense_masks or not is_dense_mask)
        found = Eligibility(kernel.lossy, kernel.bits, takes_mask, variants=kernel.variants)
        found = replace(found, is_entrant=bool(entrants([kernel])))
        if kernel.quality == "sparse":
            found = replace(found, lacking=self._lacking(kernel))
        if kernel not in self.state.allowed_kernels():
            return replace(found, refusals=(say("refusal.switched_off", setting=kernel.switch),))
        if reasons := safety.builds.device_refusals(kernel, device):
            return replace(found, refusals=(*reasons, *given.irregular))
        if reasons := kernel.refusals(given):
            return replace(found, refusals=tuple(reasons))
        demotion = safety.demotion_of(kernel, self.signature) or safety.demotion_of(kernel, given)
        has_layers = safety.demotions.has_layers(kernel, self.signature)
        found = replace(found, demotion=demotion, has_demoted_layers=has_layers)
        verdict = safety.verdicts.known(kernel, device)
        if verdict is None and given.capturing:
            reason = say("refusal.untested_in_capture")
            return replace(found, refusals=(reason,))
        if kernel.compiles:
            is_ready = safety.verdicts.is_precompiled(kernel, device) and precompiling.covers(given)
            found = replace(found, would_compile=not is_ready)
        if verdict is None:
            return replace(found, is_tested=False)
        if verdict.state == "unverified":
            self.troubled.append(kernel)
            return replace(
                found, refusals=(say("refusal.self_test_unfinished", detail=verdict.detail),)
            )
        if verdict.state != "working":
            return replace(
                found, refusals=(say("refusal.self_test_failed", detail=verdict.detail),)
            )
        reasons = refusals_of(kernel, verdict.traits, given, self.scope)
        obstacle = self._in_capture(kernel, verdict.traits) if given.capturing else ""
        return replace(found, refusals=tuple(reasons), obstacle=obstacle)

    def _lacking(self, kernel: Kernel) -> tuple[Text, ...]:
        """One call on the CPU says nothing of a machine that has a GPU."""
        device = self.signature.device
        device = device if device.is_gpu else self.state.hardware.main_device()
        if reasons := self.safety.builds.device_refusals(kernel, device):
            return tuple(reasons)
        verdict = self.safety.verdicts.known(kernel, device)
        if verdict and verdict.state == "broken":
            return (say("refusal.self_test_failed", detail=verdict.detail),)
        return ()

    def _in_capture(self, kernel: Kernel, traits: Traits) -> Text:
        if not self.safety.has_run(kernel, self.signature):
            return say("refusal.new_in_capture")
        can_check = traits.repairable and self.safety.tallies.is_allocated
        if kernel.lossy and self.state.settings.guards and not can_check:
            return say("refusal.unchecked_in_capture")
        return ""
