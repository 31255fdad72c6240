"""The files that a trial leaves, and the figures that are read from them."""

import wave

import pytest
import torch

pytest.importorskip("kornia")
from attention_router.runtime.trials import frame_store
from attention_router.runtime.trials.trial import Measure
from PIL import Image

CPU = torch.device("cpu")


def measured(folder, reference, candidate):
    kept = frame_store.FrameStore(folder.parent, folder.name, 1)
    kept.keep_reference(0, frame_store.clip_of([reference], [], 24), bool)
    return kept.measure(0, frame_store.clip_of([candidate], [], 24), CPU, bool)


@pytest.mark.parametrize("thinning", [1, 2, 4])
def test_every_frame_counts_and_only_equal_values_are_identical(tmp_path, monkeypatch, thinning):
    frames = torch.full((40, 8, 8, 3), 0.4)
    monkeypatch.setattr(frame_store, "MOST_SHOWN_FRAMES", 10)
    monkeypatch.setattr(frame_store, "MOST_REFERENCE_BYTES", frames.numel() // thinning)
    flickering, nudged = frames.clone(), frames.clone()
    flickering[1::2], nudged[1, 0, 0, 0] = 0, 0.4001
    found = measured(tmp_path, frames, flickering)
    assert (found.psnr, found.thinning) == (pytest.approx(10.97, abs=0.01), thinning)
    assert not measured(tmp_path, frames, nudged).is_identical
    assert measured(tmp_path, frames, frames.clone()).is_identical


def test_a_long_clip_is_thinned_and_shrunk_to_the_limits_and_its_worst_frame_found(
    tmp_path, monkeypatch
):
    frames = torch.rand(30, 40, 60, 4)
    monkeypatch.setattr(frame_store, "MOST_REFERENCE_BYTES", frames.numel() // 3)
    monkeypatch.setattr(frame_store, "MOST_SHOWN_PIXELS", 30 * 20 * 30)
    monkeypatch.setattr(frame_store, "MOST_LOSSLESS_PIXELS", 0)
    sound = {"waveform": torch.rand(1, 2, 500) - 0.5, "sample_rate": 1000}
    kept, clip = (
        frame_store.FrameStore(tmp_path, "search", 1),
        frame_store.clip_of([frames], [sound], 24),
    )
    kept.show("exact", 0, clip, bool)
    kept.keep_reference(0, clip, bool)
    most = frames.numel() / 3 + sound["waveform"].nbytes + 31 * 128  # each array has a header
    assert (tmp_path / "search/reference-0.npy").stat().st_size <= most
    with Image.open(tmp_path / "search/exact/0/29.jpg") as last:
        assert last.size == (30, 20)
    with wave.open(str(tmp_path / "search/exact/0/sound.wav")) as saved:
        assert saved.getparams()[:4] == (2, 2, 1000, 500)
    assert kept.measure(0, clip, CPU, bool) == Measure(ssim=1.0, has_sound=True, same_picture=True)
    frames[21] *= 0.5
    sound["waveform"] *= 0.9
    found = kept.measure(0, frame_store.clip_of(frames.split(7), [sound], 24), CPU, bool)
    assert (found.worst_frame, found.audio_snr) == (21, pytest.approx(20, abs=0.01))
    kept.remove()
    assert not list(tmp_path.iterdir())
