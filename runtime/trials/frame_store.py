"""Keeps what the trials render on disk, one frame at a time.

The viewer gets a file for each frame, since two browser videos cannot be held to the same frame.
The metrics get a lossless copy, since a trial may be rendered before the reference is.
"""

from __future__ import annotations

import hashlib
import io
import math
import os
import shutil
import wave
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy
import torch
from PIL import Image
from torch import Tensor

from ...messages.message import say
from . import metrics
from .metrics import Audio, Measure
from .trial import Footage, Trial

# A trial's outputs share these. 81 frames of 720p fit, and a longer clip is thinned or shrunk.
MOST_LOSSLESS_BYTES = 2**28
MOST_SHOWN_PIXELS = 120_000_000
MOST_SHOWN_FRAMES = 2000
MOST_PNG_PIXELS = 16_000_000
JPEG_QUALITY = 92
USUAL_FPS = 16.0
MOST_THREADS = 8
Tick = Callable[[], object]  # is told of each frame, and may raise a cancellation


@dataclass
class Clip:
    """The frames and the sound of one output."""

    frames: list[Tensor]  # views of the node's own tensors
    sound: Audio | None
    fps: float | None


def clip_of(pictures: Sequence[Any], sounds: Sequence[Audio], fps: Any) -> Clip:
    """Joins a capture's inputs, which are lists of videos or of batches of frames."""
    frames: list[Tensor] = []
    sounds = [each for each in sounds if each is not None]
    for picture in pictures:
        if hasattr(picture, "get_components"):
            parts = picture.get_components()
            picture, fps = parts.images, float(parts.frame_rate)
            sounds += [parts.audio] if parts.audio else []
        if isinstance(picture, Tensor) and picture.ndim >= 3 and picture.numel():
            frames += picture.detach().reshape(-1, *picture.shape[-3:]).unbind()
    sound = None
    if sounds:
        waveform = torch.cat([item.cpu() for each in sounds for item in each["waveform"]], 1)
        sound = {"waveform": waveform.float(), "sample_rate": int(sounds[0]["sample_rate"])}
    return Clip(frames, sound, fps if isinstance(fps, int | float) and fps > 0 else None)


# Each file is encoded in memory, since only Python's own write says why a disk refused it.
def _npy(array: Any) -> bytes:
    numpy.save(file := io.BytesIO(), array)
    return file.getvalue()


def _picture(pixels: Any, scale: float, extension: str) -> bytes:
    image = Image.fromarray(pixels[..., :3] if pixels.shape[2] > 2 else pixels[..., 0])
    image.thumbnail((math.ceil(image.width * scale), math.ceil(image.height * scale)))
    options = {"quality": JPEG_QUALITY, "subsampling": 0, "compress_level": 1}
    image.save(file := io.BytesIO(), "png" if extension == "png" else "jpeg", **options)
    return file.getvalue()


def _wav(sound: Audio) -> bytes:
    samples = (sound["waveform"][:2].nan_to_num().clamp(-1, 1) * 32767).short()
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((len(samples), 2, sound["sample_rate"], 0, "NONE", ""))
        writer.writeframes(samples.T.contiguous().numpy().tobytes())
    return file.getvalue()


class FrameStore:
    """The frames of one search's trials."""

    def __init__(self, folder: Path, outputs: int) -> None:
        self.shown, self.lossless, self._outputs = folder / "frames", folder / "lossless", outputs

    def keep(self, trial: str, output: str, clip: Clip, tick: Tick) -> Footage:
        """Writes an output's files. Raises OSError."""
        folder, frames = self.shown / trial / output, clip.frames
        for each in (folder, self.lossless / trial):
            each.mkdir(parents=True, exist_ok=True)
        step = math.ceil(len(frames) / MOST_SHOWN_FRAMES) or 1
        shown = sum(frame.shape[:2].numel() for frame in frames[::step]) * self._outputs
        extension = "png" if shown <= MOST_PNG_PIXELS else "jpg"
        scale = min(1, MOST_SHOWN_PIXELS / max(shown, 1)) ** 0.5
        size = sum(frame.numel() for frame in frames) * self._outputs
        thinning = math.ceil(size / MOST_LOSSLESS_BYTES) or 1

        def encode(place: int) -> tuple[bytes, bytes]:
            """Uses NumPy, since torch would start a pool of its own in each thread."""
            values = numpy.add(frames[place].cpu().float().numpy(), 0, order="C")  # -0.0 is 0.0
            digest = hashlib.sha256(values.data).digest()
            pixels = (numpy.fmax(values, 0).clip(max=1) * 255).round().astype(numpy.uint8)
            if place % step == 0:
                (folder / f"{place}.{extension}").write_bytes(_picture(pixels, scale, extension))
            strips = numpy.array_split(pixels, min(thinning, len(pixels)))
            return digest, _npy(strips[place % len(strips)])  # each from another height

        digests = hashlib.sha256()
        pool = ThreadPoolExecutor(min(MOST_THREADS, os.cpu_count() or 1), "attention frames")
        with pool, (self.lossless / trial / output).open("wb") as file:
            for digest, strip in pool.map(encode, range(len(frames))):
                tick()
                digests.update(digest)
                file.write(strip)
            if clip.sound:
                file.write(_npy(clip.sound["waveform"].numpy()))
                (folder / "sound.wav").write_bytes(_wav(clip.sound))
        shapes = hashlib.sha256(str([frame.shape for frame in frames]).encode()).hexdigest()
        rate, fps = clip.sound["sample_rate"] if clip.sound else None, clip.fps or USUAL_FPS
        hashes = shapes, digests.hexdigest()
        return Footage(len(frames), step, extension, fps, rate, thinning, *hashes)

    def measure(
        self, pair: Sequence[Trial], output: str, device: torch.device, tick: Tick
    ) -> Measure:
        """Compares the second trial's output with the first's, or raises ValueError."""
        ours, theirs = (each.footage.get(output) for each in pair)
        extents = {each and (each.shapes, each.sample_rate) for each in (ours, theirs)}
        if not (ours and theirs and len(extents) == 1):
            raise ValueError(say("search.other_length"))
        paths = [self.lossless / each.name / output for each in pair]
        if not all(path.exists() for path in paths):
            raise ValueError(say("search.frames_gone"))

        def read() -> list[Tensor]:
            return [torch.from_numpy(numpy.load(file)) for file in (first, second)]

        def frames() -> Iterator[Sequence[Tensor]]:
            for _ in range(ours.frames):
                tick()
                yield [each.to(device) / 255 for each in read()]

        with paths[0].open("rb") as first, paths[1].open("rb") as second:
            found = metrics.of_frames(frames(), device) if ours.frames else Measure()
            if rate := ours.sample_rate:
                sounds = ({"waveform": each, "sample_rate": rate} for each in read())
                found = replace(found, audio_snr=metrics.snr(*sounds), has_sound=True)
        return replace(found, same_picture=ours.values == theirs.values)

    def forget(self, trial: str, only_lossless: bool = False) -> None:
        """Removes a trial's files."""
        for folder in [self.lossless] if only_lossless else [self.lossless, self.shown]:
            shutil.rmtree(folder / trial, ignore_errors=True)
