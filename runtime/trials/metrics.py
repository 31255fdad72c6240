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
class Measure:
    """How close one output is to the same output of the reference."""

    psnr: float | None = None  # of all frames' mean squared error; None where there is none
    ssim: float | None = None  # None where there is only sound
    worst_frame: int = 0  # from 0
    audio_snr: float | None = None  # None where the sounds are equal
    has_sound: bool = False
    same_picture: bool = False  # every value of every frame is equal
    least_ssim: float = 1.0  # of any frame
    sharpness: float | None = None  # as a share of the reference's; None where that is flat

    @property
    def is_identical(self) -> bool:
        return (self.same_picture or self.ssim is None) and self.audio_snr is None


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


def _ssim(reference: Tensor, candidate: Tensor) -> float:
    if not (_is_finite(reference) and _is_finite(candidate)):
        return 0.0
    window = min(SSIM_WINDOW, (min(reference.shape[:2]) - 1) | 1)  # odd, and inside the frame
    first, second = (each.movedim(2, 0)[None].contiguous() for each in (reference, candidate))
    similarity = _kornia().metrics.ssim(first, second, window, eps=0.0, padding="valid")
    return float(similarity.nan_to_num(0, 0, 0).mean())


def _sharpness(frame: Tensor) -> float:
    """Returns the variance of the Laplacian of the frame in grey."""
    grey = frame[..., :3].mean(2)[None, None]
    return float(_kornia().filters.laplacian(grey, 3, "replicate").var(correction=0))


def of_frames(pairs: Iterable[Sequence[Tensor]], device: torch.device) -> Measure:
    """Measures pairs of frames, each with the reference first."""
    errors, similarities, sharp, as_sharp = [], [], 0.0, 0.0
    for pair in pairs:
        reference, candidate = (each.to(device, torch.float32) for each in pair)
        errors.append(_mean_squared_error(reference, candidate))
        similarities.append(_ssim(reference, candidate) if errors[-1] else 1.0)
        sharp, as_sharp = sharp + _sharpness(reference), as_sharp + _sharpness(candidate)
    psnr = 10 * math.log10(len(errors) / sum(errors)) if any(errors) else None
    ssim, worst = sum(similarities) / len(errors), errors.index(max(errors))
    share = as_sharp / sharp if sharp > FAINTEST and math.isfinite(sharp + as_sharp) else None
    return Measure(psnr, ssim, worst, least_ssim=min(similarities), sharpness=share)


def snr(reference: Audio, candidate: Audio) -> float | None:
    """Returns the signal-to-noise ratio in dB, or None for equal sounds.

    Raises ValueError if they differ in length, rate or channels.
    """
    shapes = ((each["waveform"].shape, each["sample_rate"]) for each in (reference, candidate))
    first, second = (
        say("compare.sound", channels=shape[:-1].numel(), samples=shape[-1], rate=rate)
        for shape, rate in shapes
    )
    if first != second:
        raise ValueError(say("compare.sounds", reference=first, candidate=second))
    signal, other = (each["waveform"].cpu().double().flatten() for each in (reference, candidate))
    if not (noise := _mean_squared_error(signal, other)):
        return None
    return 10 * math.log10(max(signal.nan_to_num(0, 0, 0).square().mean().item(), FAINTEST) / noise)
