"""V-JEPA 2, a trained video transformer, with its attention replaced by any function."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

MODEL = "facebook/vjepa2-vitl-fpc64-256"
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's, as it was trained
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def read_clip(path: Path, frames: int, side: int) -> Tensor:
    """Reads the first frames, cropped to a square, as (1, frames, 3, side, side)."""
    av: Any = importlib.import_module("av")
    pictures = []
    try:
        with path.open("rb") as file, av.open(file) as clip:
            for _, frame in zip(range(frames), clip.decode(video=0), strict=False):
                pixels = torch.from_numpy(frame.to_ndarray(format="rgb24")).permute(2, 0, 1)
                edge = min(pixels.shape[1:])
                top, left = ((size - edge) // 2 for size in pixels.shape[1:])
                square = pixels[None, :, top : top + edge, left : left + edge] / 255
                pictures.append(
                    torch.nn.functional.interpolate(square, side, mode="bilinear", antialias=True)
                )
    except (OSError, IndexError, av.FFmpegError) as error:
        raise SystemExit(f"{path} cannot be read as a video: {error}") from None
    if len(pictures) < frames:
        raise SystemExit(f"{path} has {len(pictures)} frames, and --frames is {frames}.")
    mean, deviation = (torch.tensor(values)[:, None, None] for values in (MEAN, DEVIATION))
    return ((torch.cat(pictures) - mean) / deviation)[None]


class Encoder:
    def __init__(self, name: str, side: int, device: torch.device) -> None:
        transformers: Any = importlib.import_module("transformers")
        transformers.AttentionInterface.register("given", self._attention)
        model = transformers.AutoModel.from_pretrained(
            name, crop_size=side, attn_implementation="given", dtype=torch.float32
        )
        self._model, self._device = model.encoder.to(device).eval(), device
        self._attend: Attend = torch.nn.functional.scaled_dot_product_attention

    def _attention(self, _: Any, q: Tensor, k: Tensor, v: Tensor, *__: Any, **___: Any) -> Any:
        return self._attend(q.half(), k.half(), v.half()).transpose(1, 2).to(v.dtype), None

    def __call__(self, clip: Tensor, attend: Attend) -> Tensor:
        """Encodes a clip. `attend` gets each layer's fp16 Q, K and V, as (1, 16, tokens, 64)."""
        self._attend = attend
        dtype = torch.float16 if self._device.type == "cuda" else torch.bfloat16
        with torch.autocast(self._device.type, dtype):
            out: Tensor = self._model(clip.to(self._device)).last_hidden_state
        return out
