"""Makes Attention Compare's result: two clips beside their difference, and the metrics in words."""

from __future__ import annotations

import base64
import io
from collections.abc import Callable, Iterator
from dataclasses import asdict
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


def _panel_size(frames: int, height: int, width: int) -> tuple[int, int]:
    """Returns a panel's height and width, which are even, as video encoders need."""
    fitting = (MOST_BYTES / (frames * height * width * 3 * 3 * 4)) ** 0.5
    scale = min(fitting, max(1, -(-NARROWEST // width)))
    return max(2, int(height * scale) & ~1), max(2, int(width * scale) & ~1)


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
    height, width = _panel_size(*reference.shape[:3])
    labels = _labels(width)
    sheet = torch.empty(len(reference), len(labels) + height, 3 * width, 3)
    sheet[:, : len(labels)] = labels
    for frame, *pair in zip(sheet, reference, candidate, strict=True):
        first, second = (metrics.as_shown(each.cpu()) for each in pair)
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


def _sentence(found: dict[str, Any], non_finite: list[Message]) -> Message:
    parts = [say("compare.identical")]
    if found["psnr"] is not None:
        parts = [say("compare.picture", psnr=found["psnr"], ssim=found["ssim"])]
        if found["sharpness"] is not None:
            parts.append(say("compare.sharpness", share=found["sharpness"]))
        if (frames := found["frames"]) > 1:
            parts.append(say("compare.worst", frame=found["worst_frame"] + 1, frames=frames))
    if found.get("audio_snr") is not None:
        parts.append(say("compare.snr", snr=found["audio_snr"]))
    elif "audio_snr" in found:
        parts.append(say("compare.same_sound"))
    return say("compare.report", parts=non_finite + parts)


def compare(
    images: tuple[Tensor, Tensor],
    sounds: tuple[Audio | None, Audio | None],
    device: torch.device,
    show_progress: Callable[[int, int], object],
) -> tuple[Tensor, dict[str, Any], Message]:
    """Gives the sheet, the figures and their words. Of each pair, the reference comes first.

    Raises ValueError if the two cannot be compared.
    """
    metrics.require_alike(images[0].shape, images[1].shape)
    of_sound = {}
    if sounds[0] is not None and sounds[1] is not None:
        of_sound["audio_snr"] = metrics.snr(sounds[0], sounds[1])
    elif any(each is not None for each in sounds):
        raise ValueError(say("compare.one_sound"))

    def pairs() -> Iterator[tuple[Tensor, Tensor]]:
        for done, pair in enumerate(zip(*images, strict=True)):
            show_progress(done, len(images[0]))
            yield pair

    found = asdict(metrics.of_frames(pairs(), device)) | of_sound
    del found["least_ssim"]
    sides = zip(images, sounds, (say("compare.reference"), say("compare.candidate")), strict=True)
    non_finite = [each for side in sides for each in metrics.non_finite(*side)]
    found["non_finite"] = bool(non_finite)
    return _sheet(*images), found, _sentence(found, non_finite)
