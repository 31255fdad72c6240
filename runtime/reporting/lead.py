"""The sentences that a report opens with."""

from __future__ import annotations

from .estimates import Times, seconds_text

ABOUT_EQUAL = 0.05


def _took(attention: float, run: float | None) -> str:
    took = seconds_text(attention)
    if run is None:
        return f"Attention took about {took} s."
    return f"Attention took about {took} s of this {seconds_text(max(run, attention))} s run."


def _against_stock(attention: float, stock: float, in_comfyui: bool) -> str:
    is_equal, seconds = abs(stock - attention) <= ABOUT_EQUAL * stock, seconds_text(stock)
    if in_comfyui and is_equal:
        return "Stock ComfyUI would have taken about as long for it."
    if in_comfyui:
        return f"Stock ComfyUI would have taken about {seconds} s for it."
    if is_equal:
        return "Without the router it would have taken about as long."
    return f"Without the router it would have taken about {seconds} s."


def sentences(times: Times, has_calls: bool) -> list[str]:
    if not has_calls:
        return ["No attention has run yet."]
    if times.attention is None:
        return ["Attention ran, but too little of it was timed to give a figure."]
    took = _took(times.attention, times.run)
    if times.stock is None:
        return [took]
    return [took, _against_stock(times.attention, times.stock, times.run is not None)]


def small_print(times: Times) -> list[str]:
    if times.attention is None:
        return []
    notes = ["These are estimates, from calls timed on this machine."]
    if times.stock is None:
        notes.append("What stock would run has not been timed on these calls.")
    if times.untimed_calls:
        notes.append(f"Calls that were not timed, and are left out: {times.untimed_calls:,}.")
    return notes
