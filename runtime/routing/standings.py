"""Looks up, for the policy, how each contender stands on one call."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from ...kernels.contract import Kernel
from ...kernels.signature import Signature
from ..calls.scope import Scope
from ..guards.demotions import Demotion
from .facts import Standing
from .lengths import lengths_in
from .request import split_contender

if TYPE_CHECKING:
    from .router import Router


class Standings(dict[str, Standing]):
    """Filled in as it is read, so that no library is imported for a call that it cannot get."""

    def __init__(
        self, router: Router, scope: Scope, signature: Signature, passed_over: tuple[Demotion, ...]
    ) -> None:
        self.router, self.safety, self.scope = router, router.safety, scope
        self.signature, self.passed_over = signature, {each.backend: each for each in passed_over}
        self.troubled: list[Kernel] = []  # their self-tests could not finish

    def __missing__(self, contender: str) -> Standing:
        name, unmasked = split_contender(contender)
        signature = self.signature.without_mask() if unmasked else self.signature
        if name == "sdpa":
            standing = Standing()
        elif name in self.router.kernels:
            standing = self._of(self.router.kernels[name], signature)
        else:
            standing = Standing(refusals=("there is no such backend",))
        self[contender] = standing
        return standing

    def _of(self, kernel: Kernel, signature: Signature) -> Standing:
        device = signature.device
        is_dense_mask = signature.mask_per_query or signature.mask_per_head
        takes_mask = kernel.support.masks and (kernel.support.dense_masks or not is_dense_mask)
        standing = Standing(kernel.lossy, kernel.bits, takes_mask, variants=kernel.variants)
        standing = replace(standing, is_sparse=kernel.quality == "sparse")
        if kernel not in self.router.allowed_kernels():
            return replace(standing, refusals=(f"the setting {kernel.switch} is off",))
        if reasons := self.safety.builds.device_refusals(kernel, device):
            return replace(standing, refusals=(*reasons, *signature.irregular))
        if reasons := kernel.refusals(signature):
            return replace(standing, refusals=tuple(reasons))
        demotion = self.passed_over.get(kernel.name) or self.safety.demotion_of(kernel, signature)
        safer = self._safer(kernel) if demotion and demotion.by_data else None
        standing = replace(standing, demotion=demotion, safer=safer)
        verdict = self.safety.verdicts.known(kernel, device)
        if verdict is None and signature.capturing:
            reason = "it has not been self-tested, which cannot wait during graph capture"
            return replace(standing, refusals=(reason,))
        if verdict is None:
            return replace(standing, is_tested=False)
        if verdict.state == "unverified":
            self.troubled.append(kernel)
            return replace(standing, refusals=(f"its self-test will be retried: {verdict.detail}",))
        if verdict.state != "working":
            return replace(standing, refusals=(f"it failed its self-test: {verdict.detail}",))
        obstacle = self._obstacle(kernel, signature, verdict.traits.repairable)
        reasons = kernel.refusals(signature, verdict.traits)
        return replace(standing, refusals=tuple(reasons), obstacle=obstacle)

    def _safer(self, kernel: Kernel) -> str | None:
        safer, device = self.router.kernels.get(kernel.safer or ""), self.signature.device
        if safer is None or not self.safety.verdicts.is_testable(safer, device):
            return None
        return None if kernel.runs_like(safer, device) else safer.name

    def _obstacle(self, kernel: Kernel, signature: Signature, repairable: bool) -> str:
        if signature.capturing and not self.safety.has_run(kernel, signature):
            return "it has not run this shape before the graph capture"
        if signature.capturing and kernel.lossy and self.router.settings.guards and not repairable:
            return "its output cannot be checked during graph capture without Triton"
        if kernel.slow_on_new_lengths and lengths_in(self.scope, signature).too_many(signature):
            return "the lengths keep changing, and each new one costs it a slow set-up"
        return ""
