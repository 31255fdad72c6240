"""Measures how close one picture, clip or sound is to another, and shows that for Compare."""

from __future__ import annotations

import base64
import io
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from ...messages.message import Message, say
from ..system.findings import brief
from . import metrics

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


GAIN = 4  # or the difference would be too dark to see
MOST_BYTES = 2 * 2**30  # at full size, 300 frames of 720p would take 10 GB
THUMBNAIL = 1200  # pixels
NARROWEST = 192  # room for a label


def _labels(width: int) -> Tensor:
    """Draws the panels' names. They are in English, since Pillow's font has no other script."""
    size = max(12, width // 24)
    strip = Image.new("RGB", (3 * width, 2 * size))
    names = say("compare.reference"), say("compare.candidate"), say("compare.difference", gain=GAIN)
    font = ImageFont.load_default(size)
    for place, name in enumerate(names):
        ImageDraw.Draw(strip).text((place * width + size // 2, size // 3), str(name), font=font)
    return torch.from_numpy(numpy.array(strip)) / 255


def _sheet(reference: Tensor, candidate: Tensor) -> Tensor:
    frames, height, width = reference.shape[:3]
    fitting = (MOST_BYTES / (frames * height * width * 3 * 3 * 4)) ** 0.5
    scale = min(fitting, max(1, -(-NARROWEST // width)))
    height, width = (max(2, int(x * scale) & ~1) for x in (height, width))  # even, for encoders
    labels = _labels(width)
    sheet = torch.empty(frames, len(labels) + height, 3 * width, 3)
    sheet[:, : len(labels)] = labels
    for frame, *pair in zip(sheet, reference, candidate, strict=True):
        first, second = (each.cpu().float().nan_to_num(0.0).clamp(0, 1) for each in pair)
        panels = torch.stack((first, second, ((first - second).abs() * GAIN).clamp(max=1)))
        panels = panels[..., : 3 if panels.shape[3] >= 3 else 1].movedim(3, 1)
        mode = "area" if width < first.shape[1] - 1 else "nearest"
        panels = torch.nn.functional.interpolate(panels, (height, width), mode=mode)
        frame[len(labels) :] = panels.permute(2, 0, 3, 1).flatten(1, 2)
    return sheet


def thumbnail(frame: Tensor) -> str:
    """Returns one frame of the sheet as a data URL, for the node's panel."""
    image = Image.fromarray((frame * 255).round().byte().numpy())
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    image.save(file := io.BytesIO(), "jpeg", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def _require_alike(reference: torch.Size, candidate: torch.Size) -> None:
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


def compare(
    images: tuple[Tensor, Tensor],
    sounds: tuple[Audio | None, Audio | None],
    device: torch.device,
    show_progress: Callable[[int, int], object],
) -> tuple[Tensor, dict[str, Any], Message]:
    """Gives the sheet, the figures and their words. Of each pair, the reference comes first.

    Raises ValueError if the two cannot be compared.
    """
    _require_alike(images[0].shape, images[1].shape)
    if (sounds[0] is None) != (sounds[1] is None):
        raise ValueError(say("compare.one_sound"))
    frames = len(images[0])
    snr = metrics.snr(sounds[0], sounds[1]) if sounds[0] and sounds[1] else None

    def pairs() -> Iterator[tuple[Tensor, Tensor]]:
        for done, pair in enumerate(zip(*images, strict=True)):
            show_progress(done, frames)
            yield pair

    measure = metrics.of_frames(pairs(), device)
    sides = zip(images, sounds, (say("compare.reference"), say("compare.candidate")), strict=True)
    parts = [each for side in sides for each in metrics.non_finite(*side)]
    found = {name: getattr(measure, name) for name in ("psnr", "ssim", "worst_frame", "sharpness")}
    found |= {"frames": frames, "non_finite": bool(parts)}
    if measure.psnr is None:
        parts.append(say("compare.identical"))
    else:
        parts.append(say("compare.picture", psnr=measure.psnr, ssim=measure.ssim))
        if measure.sharpness is not None:
            parts.append(say("compare.sharpness", share=measure.sharpness))
        if frames > 1:
            parts.append(say("compare.worst", frame=measure.worst_frame + 1, frames=frames))
    if sounds[0]:
        found["audio_snr"] = snr
        parts.append(say("compare.same_sound") if snr is None else say("compare.snr", snr=snr))
    return _sheet(*images), found, say("compare.report", parts=parts)
