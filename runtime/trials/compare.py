"""Makes Attention Compare's result: two clips beside their difference, and the metrics in words."""

from __future__ import annotations

import base64
import io
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from ...messages.message import Message, say
from . import metrics
from .metrics import Audio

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
