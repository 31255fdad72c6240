"""Keeps what the trials render in ComfyUI's temp folder, one frame at a time.

The viewer gets a file for each frame, since two browser videos cannot be held to the same frame.
"""

from __future__ import annotations

import hashlib
import math
import shutil
import wave
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch
from PIL import Image
from torch import Tensor

from ...messages.message import say
from . import metrics
from .metrics import Audio
from .trial import EXACT, Measure

# The outputs share these. 300 frames of 720p just fit, and a longer clip is thinned or shrunk.
MOST_REFERENCE_BYTES = 2**30
MOST_SHOWN_PIXELS = 280_000_000  # of one trial
MOST_SHOWN_FRAMES = 2000
MOST_LOSSLESS_PIXELS = 16_000_000
JPEG_QUALITY = 92
USUAL_FPS = 16.0


@dataclass
class Clip:
    """The frames and the sound of one output."""

    frames: list[Tensor]  # views of the node's own tensors
    sound: Audio | None
    fps: float | None


@dataclass(frozen=True)
class Shown:
    """The viewer's files for one output of one trial."""

    subfolder: str  # of the temp folder
    frames: int
    step: int  # only every such frame has a file
    extension: str
    fps: float
    has_sound: bool


class _Reference(NamedTuple):
    """What is known of one exact output, beside its file."""

    shapes: list[torch.Size]  # of its frames
    digest: bytes
    thinning: int
    sample_rate: int | None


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
            frames += picture.reshape(-1, *picture.shape[-3:]).unbind()
    sound = None
    if sounds:
        waveform = torch.cat([item.cpu() for each in sounds for item in each["waveform"]], 1)
        sound = {"waveform": waveform.float(), "sample_rate": int(sounds[0]["sample_rate"])}
    return Clip(frames, sound, fps if isinstance(fps, int | float) and fps > 0 else None)


def _as_saved(frame: Tensor) -> Tensor:
    return (metrics.as_shown(frame) * 255).round().to("cpu", torch.uint8)


def _digest(frames: list[Tensor]) -> bytes:
    """Hashes every value, since the reference's file has only 8 bits, or only strips."""
    digest = hashlib.sha256()
    for frame in frames:
        digest.update((frame.cpu().float() + 0.0).contiguous().numpy().data)  # -0.0 equals 0.0
    return digest.digest()


def _strips(frames: list[Tensor], thinning: int) -> Iterator[Tensor]:
    """Yields one strip of every frame, each from another height, as a saved picture has it."""
    for place, frame in enumerate(frames):
        strips = frame.chunk(thinning)
        yield _as_saved(strips[place % len(strips)])


def _write_sound(path: Path, sound: Audio) -> None:
    samples = (sound["waveform"][:2].nan_to_num().clamp(-1, 1) * 32767).short()
    with path.open("wb") as file, wave.open(file, "wb") as writer:
        writer.setparams((len(samples), 2, sound["sample_rate"], 0, "NONE", ""))
        writer.writeframes(samples.T.contiguous().numpy().tobytes())


class FrameStore:
    """The frames of one search's trials, on disk."""

    def __init__(self, temp: Path, name: str, outputs: int) -> None:
        self._temp, self._folder, self._outputs = temp, temp / name, outputs
        self.shown: dict[str, dict[int, Shown]] = {}  # by trial and output
        self._references: dict[int, _Reference] = {}

    def _reference(self, number: int) -> Path:
        return self._folder / f"reference-{number}.npy"

    def show(self, trial: str, number: int, clip: Clip, tick: Callable[[], object]) -> None:
        folder = self._folder / trial / str(number)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True, exist_ok=True)
        step = math.ceil(len(clip.frames) / MOST_SHOWN_FRAMES) or 1
        pixels = sum(frame.shape[:2].numel() for frame in clip.frames[::step]) * self._outputs
        extension = "png" if pixels <= MOST_LOSSLESS_PIXELS else "jpg"
        scale = min(1, MOST_SHOWN_PIXELS / max(pixels, 1)) ** 0.5
        for place in range(0, len(clip.frames), step):
            tick()
            frame = _as_saved(clip.frames[place])
            image = Image.fromarray(
                (frame[..., :3] if frame.shape[2] > 2 else frame[..., 0]).numpy()
            )
            image.thumbnail((math.ceil(image.width * scale), math.ceil(image.height * scale)))
            options = {"quality": JPEG_QUALITY, "subsampling": 0, "compress_level": 1}
            image.save(folder / f"{place}.{extension}", None, **options)
        if clip.sound:
            _write_sound(folder / "sound.wav", clip.sound)
        subfolder, fps = folder.relative_to(self._temp).as_posix(), clip.fps or USUAL_FPS
        shown = Shown(subfolder, len(clip.frames), step, extension, fps, bool(clip.sound))
        self.shown[trial] = {**self.shown.get(trial, {}), number: shown}

    def keep_reference(self, number: int, clip: Clip, tick: Callable[[], object]) -> Measure:
        """Stores an exact output, losslessly in the 8 bits that a saved picture has."""
        size = sum(frame.numel() for frame in clip.frames) * self._outputs
        thinning = math.ceil(size / MOST_REFERENCE_BYTES) or 1
        with self._reference(number).open("wb") as file:
            for strip in _strips(clip.frames, thinning):
                tick()
                numpy.save(file, strip.numpy())
            if clip.sound:
                numpy.save(file, clip.sound["waveform"].numpy())
        rate = clip.sound["sample_rate"] if clip.sound else None
        shapes = [frame.shape for frame in clip.frames]
        self._references[number] = _Reference(shapes, _digest(clip.frames), thinning, rate)
        return Measure(ssim=1.0 if shapes else None, has_sound=bool(rate), same_picture=True)

    def measure(
        self, number: int, clip: Clip, device: torch.device, tick: Callable[[], object]
    ) -> Measure:
        """Compares an output with its reference. Raises ValueError if that cannot be done."""
        if number not in self._references:
            raise ValueError(say("search.no_reference"))
        shapes, digest, thinning, rate = self._references[number]
        if shapes != [frame.shape for frame in clip.frames] or bool(rate) != bool(clip.sound):
            raise ValueError(say("search.other_length"))

        def pairs() -> Iterator[tuple[Tensor, Tensor]]:
            for strip in _strips(clip.frames, thinning):
                tick()
                yield torch.from_numpy(numpy.load(file)) / 255, strip / 255

        is_same = _digest(clip.frames) == digest
        found: dict[str, Any] = {"has_sound": bool(rate), "same_picture": is_same}
        with self._reference(number).open("rb") as file:
            if shapes:
                found |= asdict(metrics.of_frames(pairs(), device))
                del found["frames"]
            if clip.sound:
                sound = {"waveform": torch.from_numpy(numpy.load(file)), "sample_rate": rate}
                found["audio_snr"] = metrics.snr(sound, clip.sound)
        return Measure(**found, thinning=1 if is_same else thinning)

    def listed(self, trial: str) -> dict[int, dict[str, Any]]:
        return {number: asdict(each) for number, each in sorted(self.shown.get(trial, {}).items())}

    def forget(self, trial: str) -> None:
        self.shown.pop(trial, None)
        shutil.rmtree(self._folder / trial, ignore_errors=True)
        if trial == EXACT:
            self.forget_references()

    def forget_references(self) -> None:
        self._references.clear()
        for path in self._folder.glob("reference-*"):
            path.unlink(missing_ok=True)

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
