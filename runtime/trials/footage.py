"""Keeps what the trials render in ComfyUI's temp folder, one frame at a time.

The viewer gets a file for each frame, since two browser videos cannot be held to the same frame.
"""

from __future__ import annotations

import math
import shutil
import wave
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy
import torch
from PIL import Image
from torch import Tensor

from ...messages.message import say
from . import closeness
from .closeness import Audio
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


def clip_of(pictures: Sequence[Any], sounds: Sequence[Audio], fps: Any) -> Clip:
    """ComfyUI gives each input as a list. A picture is a batch of frames, or a video."""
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
    return (closeness.as_shown(frame) * 255).round().to("cpu", torch.uint8)


def _write_sound(path: Path, sound: Audio) -> None:
    samples = (sound["waveform"][:2].nan_to_num().clamp(-1, 1) * 32767).short()
    with path.open("wb") as file, wave.open(file, "wb") as writer:
        writer.setparams((len(samples), 2, sound["sample_rate"], 0, "NONE", ""))
        writer.writeframes(samples.T.contiguous().numpy().tobytes())


class Footage:
    def __init__(self, temp: Path, name: str, outputs: int) -> None:
        self._temp, self._folder, self._outputs = temp, temp / name, outputs
        self.shown: dict[str, dict[int, Shown]] = {}  # by trial and output
        self._references: dict[int, tuple[int, int, int | None]] = {}  # frames, step, sound's rate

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
        """Losslessly, in the 8 bits that a saved picture has."""
        size = sum(frame.numel() for frame in clip.frames) * self._outputs
        step = math.ceil(size / MOST_REFERENCE_BYTES) or 1
        step *= math.ceil(len(clip.frames) / step / MOST_SHOWN_FRAMES) or 1
        with self._reference(number).open("wb") as file:
            for frame in clip.frames[::step]:
                tick()
                numpy.save(file, _as_saved(frame).numpy())
            if clip.sound:
                numpy.save(file, clip.sound["waveform"].numpy())
        rate = clip.sound["sample_rate"] if clip.sound else None
        self._references[number] = len(clip.frames), step, rate
        return Measure(ssim=1.0 if clip.frames else None, has_sound=bool(clip.sound))

    def measure(
        self, number: int, clip: Clip, device: torch.device, tick: Callable[[], object]
    ) -> Measure:
        """Raises ValueError if it cannot be compared with the reference."""
        if number not in self._references:
            raise ValueError(say("search.no_reference"))
        count, step, rate = self._references[number]
        if count != len(clip.frames) or bool(rate) != bool(clip.sound):
            raise ValueError(say("search.other_length"))

        def pairs() -> Iterator[tuple[Tensor, Tensor]]:
            for frame in clip.frames[::step]:
                tick()
                reference = torch.from_numpy(numpy.load(file))
                if reference.shape != frame.shape:
                    raise ValueError(say("search.other_length"))
                yield reference, _as_saved(frame)

        found: dict[str, Any] = {"has_sound": bool(rate)}
        with self._reference(number).open("rb") as file:
            if count:
                close = closeness.of_frames(pairs(), device)
                found |= {"psnr": close.psnr, "ssim": close.ssim}
                found["worst_frame"] = close.worst_frame * step
            if clip.sound:
                sound = {"waveform": torch.from_numpy(numpy.load(file)), "sample_rate": rate}
                found["audio_snr"] = closeness.snr(sound, clip.sound)
        return Measure(**found)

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
