"""Measures how close one picture, clip or sound is to another, a frame at a time."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...messages.message import Message, say
from ..system.findings import brief

SSIM_WINDOW = 11  # as in Wang et al., 2004
FAINTEST = 1e-12  # the power of silence, so that noise added to it has a finite ratio
LARGEST = 1e6  # values are clamped to this, so that their squares stay finite
Audio = Mapping[str, Any]  # ComfyUI's: a waveform and a sample_rate


@dataclass(frozen=True)
class FrameMetrics:
    """The figures of a clip against its reference."""

    psnr: float | None  # in dB, of the mean squared error of all frames; None where identical
    ssim: float
    worst_frame: int  # from 0
    frames: int
    least_ssim: float  # of any frame
    sharpness: float | None  # as a share of the reference's; None where that is flat, or with NaN


def as_shown(frame: Tensor) -> Tensor:
    """Returns a frame from 0 to 1, as a saved picture has it: NaN is black."""
    return frame.float().nan_to_num(0.0).clamp(0, 1)


def _is_finite(frame: Tensor) -> bool:
    return all(map(math.isfinite, frame.aminmax()))  # one pass, where isfinite takes four


def non_finite(
    frames: Iterable[Tensor], sound: Audio | None, whose: Message | str
) -> list[Message]:
    """Says where a picture or a sound has NaN or infinity."""
    is_bad, found = [not _is_finite(frame) for frame in frames], []
    if any(is_bad):
        found.append(say("compare.nan_frames", whose=whose, bad=sum(is_bad), frames=len(is_bad)))
    if sound and not sound["waveform"].isfinite().all():
        found.append(say("compare.nan_sound", whose=whose))
    return found


def _mean_squared_error(reference: Tensor, candidate: Tensor) -> float:
    """Returns 0 only for equal values. NaN or infinity is an error of full scale."""
    difference = (candidate - reference).nan_to_num(1.0, 1.0, 1.0).clamp(-LARGEST, LARGEST)
    if not difference.any():
        return 0.0
    return max(difference.square().mean().item(), FAINTEST**2)


def _kornia() -> Any:
    try:
        import kornia  # it takes a second to import
    except Exception as error:
        raise ValueError(say("compare.no_kornia", error=brief(error))) from error
    return kornia


def _sharpness(frame: Tensor) -> float:
    """Returns the variance of the Laplacian of the frame in grey."""
    grey = frame[..., :3].mean(2)[None, None]
    return float(_kornia().filters.laplacian(grey, 3, "replicate").var(correction=0))


def _ssim(reference: Tensor, candidate: Tensor) -> float:
    if not (_is_finite(reference) and _is_finite(candidate)):
        return 0.0
    window = min(SSIM_WINDOW, (min(reference.shape[:2]) - 1) | 1)  # odd, and inside the frame
    first, second = (each.movedim(2, 0)[None].contiguous() for each in (reference, candidate))
    similarity = _kornia().metrics.ssim(first, second, window, eps=0.0, padding="valid")
    return float(similarity.nan_to_num(0, 0, 0).mean())


def of_frames(pairs: Iterable[Sequence[Tensor]], device: torch.device) -> FrameMetrics:
    """Measures pairs of frames, each with the reference first."""
    errors, similarities, sharp, as_sharp = [], [], 0.0, 0.0
    for pair in pairs:
        reference, candidate = (each.to(device, torch.float32) for each in pair)
        errors.append(_mean_squared_error(reference, candidate))
        similarities.append(_ssim(reference, candidate) if errors[-1] else 1.0)
        sharp, as_sharp = sharp + _sharpness(reference), as_sharp + _sharpness(candidate)
    count, total = len(errors), sum(errors)
    psnr = 10 * math.log10(count / total) if total else None
    worst = errors.index(max(errors))
    share = as_sharp / sharp if sharp > FAINTEST and math.isfinite(sharp + as_sharp) else None
    return FrameMetrics(psnr, sum(similarities) / count, worst, count, min(similarities), share)


def require_alike(reference: tuple[int, ...], candidate: tuple[int, ...]) -> None:
    """Raises ValueError with the difference between two clips' shapes, if there is one."""
    for shape in (reference, candidate):
        if len(shape) != 4 or not all(shape):
            raise ValueError(say("compare.not_images", shape=str(tuple(shape))))
    if reference[1:3] != candidate[1:3]:
        first, second = (f"{shape[2]} x {shape[1]}" for shape in (reference, candidate))
        raise ValueError(say("compare.sizes", reference=first, candidate=second))
    if reference[0] != candidate[0]:
        raise ValueError(say("compare.lengths", reference=reference[0], candidate=candidate[0]))
    if reference[3] != candidate[3]:
        raise ValueError(say("compare.channels", reference=reference[3], candidate=candidate[3]))


def _sound(audio: Audio) -> Message:
    *others, samples = audio["waveform"].shape
    rate = audio["sample_rate"]
    return say("compare.sound", channels=math.prod(others), samples=samples, rate=rate)


def snr(reference: Audio, candidate: Audio) -> float | None:
    """Returns the signal-to-noise ratio in dB, or None for equal sounds.

    Raises ValueError if they differ in length, rate or channels.
    """
    if _sound(reference) != _sound(candidate):
        raise ValueError(
            say("compare.sounds", reference=_sound(reference), candidate=_sound(candidate))
        )
    signal, other = (each["waveform"].cpu().double().flatten() for each in (reference, candidate))
    if not (noise := _mean_squared_error(signal, other)):
        return None
    return 10 * math.log10(max(signal.nan_to_num(0, 0, 0).square().mean().item(), FAINTEST) / noise)
