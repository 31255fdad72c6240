"""Which tokens of a joint sequence are text, audio or reference, by what ComfyUI says or shows.

It reads the inputs of the modules that are running, so no model is patched. A reading counts only
if it adds up to the call's own length: a model also makes calls on its text alone.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, Literal

from ...kernels.call import Span
from ..comfy import host
from .call_site import Forward, running_forwards

Spans = tuple[Span, ...]
Kind = Literal["text", "audio", "reference", "picture"]
Parts = list[tuple[Kind, int]]  # the whole sequence in order, with each part's length
H3_KINDS: dict[str, Kind] = {
    "text": "text",
    "audio": "audio",
    "cond_audio": "audio",
    "ref_audio": "audio",
    "video": "picture",
}
JOINT_MODELS = {host.FLUX, host.CHROMA, host.HUNYUAN, host.QWEN}


def _spans(parts: Iterable[tuple[Kind, int]]) -> Spans:
    spans: list[Span] = []
    start = 0
    for kind, length in parts:
        if kind != "picture" and length:
            is_joined = spans and spans[-1].kind == kind and spans[-1].stop == start
            spans.append(Span(kind, spans.pop().start if is_joined else start, start + length))
        start += length
    return tuple(spans)


def _options(forward: Forward) -> Mapping[str, Any]:
    return forward.inputs.get(host.OPTIONS) or {}


def _of_h3(forwards: Sequence[Forward], length: int) -> Parts:
    """Before ComfyUI published the layout, it came with the model's conditioning."""
    for each in forwards:
        payload = each.inputs.get(host.H3_PAYLOAD) or {}
        layout = _options(each).get(host.H3_LAYOUT) or payload.get("layout")
        if layout is not None and layout.seq_len == length:
            return [
                (H3_KINDS.get(kind, "picture" if stop == length else "reference"), stop - start)
                for start, stop, kind in layout.segments
            ]
    return []


def _tokens_in(sizes: Sequence[int], model: Forward) -> int:
    patch = getattr(model.module, host.PATCH_SIZE)
    patch = (1, patch, patch) if isinstance(patch, int) else patch
    pairs = zip(reversed(sizes), reversed(patch), strict=False)
    return math.prod(math.ceil(size / side) for size, side in pairs)


def _references(forwards: Sequence[Forward], model: Forward | None) -> tuple[int, int, int]:
    """Counts the references' tokens: before the picture, as its first frame, and after it."""
    for each in forwards:
        if counts := _options(each).get(host.REFERENCE_TOKENS):
            return 0, 0, sum(counts)
    if model is None:
        return 0, 0, 0
    if host.HUNYUAN not in model.classes:
        latents = model.inputs.get(host.REFERENCES) or ()
        return 0, 0, sum(_tokens_in(latent.shape[2:], model) for latent in latents)
    latent, frame = model.inputs.get(host.REFERENCE), model.inputs[host.PICTURE].shape[-2:]
    before = 0 if latent is None else _tokens_in(latent.shape[2:], model)
    is_guided = model.inputs.get(host.GUIDING_FRAME) is not None
    return before, _tokens_in(frame, model) if is_guided else 0, 0


def _text_and_total(forward: Forward, references: int) -> Sequence[int] | None:
    for name in forward.classes & host.TWO_STREAMS.keys():
        text, image = (forward.inputs[stream].shape[1] for stream in host.TWO_STREAMS[name])
        return text, text + image
    if forward.classes & JOINT_MODELS:  # its blocks cannot be seen once it is compiled
        texts = (forward.inputs.get(name) for name in host.TEXTS)
        text = sum(each.shape[1] for each in texts if each is not None)
        return text, text + _tokens_in(forward.inputs[host.PICTURE].shape[2:], forward) + references
    return _options(forward).get(host.IMAGE_SLICE)


def _of_joint(forwards: Sequence[Forward], q_len: int, kv_len: int) -> tuple[Parts, Parts]:
    model = next((each for each in forwards if each.classes & JOINT_MODELS), None)
    before, first_frame, after = _references(forwards, model)
    readings = (_text_and_total(each, before + after) for each in forwards)
    text = next((each[0] for each in readings if each and each[1] in (q_len, kv_len)), None)
    # Flux KV Cache leaves the references out of the queries, and appends their stored keys.
    if text is None or kv_len - q_len not in (0, after):
        return [], []
    if (picture := kv_len - text - before - first_frame - after) <= 0:
        return [], []
    image: Parts = [("reference", before + first_frame), ("picture", picture)]
    block = next(iter(getattr(model and model.module, host.BLOCKS, ())), None)
    is_text_last = getattr(block, host.IS_TEXT_LAST, False)  # Hunyuan's, in older ComfyUI
    parts: Parts = [*image, ("text", text)] if is_text_last else [("text", text), *image]
    keys: Parts = [*parts, ("reference", after)]
    return keys if q_len == kv_len else parts, keys


def _of_qwen_21(model: Forward, q_len: int, kv_len: int) -> tuple[Parts, Parts]:
    """Reads Qwen-Image 2.1, whose references are spliced into its text.

    Each part is a call of its own, with the keys of all that comes before it.
    """
    text, latents = model.inputs[host.TEXTS[0]].shape[1], model.inputs.get(host.REFERENCES) or ()
    slots = [*(model.inputs.get(host.IMAGE_SLOTS) or ()), *[text] * len(latents)][: len(latents)]
    images: Parts = [("reference", each.shape[-2:].numel()) for each in latents]
    images.append(("picture", model.inputs[host.PICTURE].shape[-2:].numel()))
    keys: Parts = []
    for (start, end), image in zip(pairwise([0, *slots, text]), images, strict=True):
        keys += [("text", max(0, end - start)), image]
        if image[1] == q_len and sum(length for _, length in keys) == kv_len:
            return [image], keys
    return [], []


def spans_of_call(q_len: int, kv_len: int) -> tuple[Spans, Spans]:
    """Returns the spans of a call's queries and of its keys. Both are empty if unknown."""
    forwards = list(running_forwards())
    try:
        if q_len == kv_len and (parts := _of_h3(forwards, q_len)):
            return _spans(parts), _spans(parts)
        if model := next((each for each in forwards if host.QWEN_21 in each.classes), None):
            queries, keys = _of_qwen_21(model, q_len, kv_len)
        else:
            queries, keys = _of_joint(forwards, q_len, kv_len)
    except (AttributeError, LookupError, TypeError, ValueError):  # a pack has changed the model
        return (), ()
    return _spans(queries), _spans(keys)
