"""The files that a trial leaves, and the figures that are read from them."""

import os
import wave

import pytest
import torch

pytest.importorskip("kornia")
from attention_router.runtime.system import storage
from attention_router.runtime.trials import frame_store, search
from attention_router.runtime.trials.trial import Measure, every_trial
from PIL import Image

CPU = torch.device("cpu")


def measured(folder, reference, candidate, *sounds):
    store, trials = frame_store.FrameStore(folder, 1), every_trial()
    pair = trials["exact"], trials["fast"]
    for trial, frames, sound in zip(
        pair, (reference, candidate), sounds or [None] * 2, strict=True
    ):
        clip = frame_store.clip_of(frames.split(7), [sound], 24)
        trial.footage["0"] = store.keep(trial.name, "0", clip, bool)
    return store.measure(pair, "0", CPU, bool), pair[1].footage["0"]


@pytest.mark.parametrize("thinning", [1, 2, 4])
def test_every_frame_counts_and_only_equal_values_are_identical(tmp_path, monkeypatch, thinning):
    frames = torch.full((40, 8, 8, 3), 0.4)
    monkeypatch.setattr(frame_store, "MOST_SHOWN_FRAMES", 10)
    monkeypatch.setattr(frame_store, "MOST_LOSSLESS_BYTES", frames.numel() // thinning)
    flickering, nudged = frames.clone(), frames.clone()
    flickering[1::2], nudged[1, 0, 0, 0] = 0, 0.4001
    found, footage = measured(tmp_path, frames, flickering)
    assert (found.psnr, footage.thinning) == (pytest.approx(10.97, abs=0.01), thinning)
    assert not measured(tmp_path, frames, nudged)[0].is_identical
    assert measured(tmp_path, frames, frames.clone())[0].is_identical


def test_a_long_clip_is_thinned_and_shrunk_to_the_limits_and_its_worst_frame_found(
    tmp_path, monkeypatch
):
    frames = torch.rand(30, 40, 60, 4)
    monkeypatch.setattr(frame_store, "MOST_LOSSLESS_BYTES", frames.numel() // 3)
    monkeypatch.setattr(frame_store, "MOST_SHOWN_PIXELS", 30 * 20 * 30)
    monkeypatch.setattr(frame_store, "MOST_PNG_PIXELS", 0)
    sound = {"waveform": torch.rand(1, 2, 500) - 0.5, "sample_rate": 1000}
    same = Measure(ssim=1.0, has_sound=True, same_picture=True, sharpness=1.0)
    assert measured(tmp_path, frames, frames, sound, sound)[0] == same
    most = frames.numel() / 3 + sound["waveform"].nbytes + 31 * 128  # each array has a header
    assert (tmp_path / "lossless/exact/0").stat().st_size <= most
    with Image.open(tmp_path / "frames/exact/0/29.jpg") as last:
        assert last.size == (30, 20)
    with wave.open(str(tmp_path / "frames/exact/0/sound.wav")) as saved:
        assert saved.getparams()[:4] == (2, 2, 1000, 500)
    darker, quieter = frames.clone(), sound | {"waveform": sound["waveform"] * 0.9}
    darker[21] *= 0.5
    found, _ = measured(tmp_path, frames, darker, sound, quieter)
    assert (found.worst_frame, found.audio_snr) == (21, pytest.approx(20, abs=0.01))


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="it needs /dev/full")
@pytest.mark.parametrize("file", ["frames/exact/0/1.png", "lossless/exact/0"])
def test_a_full_disk_is_named(tmp_path, file):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).symlink_to("/dev/full")
    with pytest.raises(OSError) as raised:
        measured(tmp_path, *torch.rand(2, 3, 64, 64, 3))
    assert storage.cause(raised.value) == "No space left on device"


def test_the_oldest_results_lose_their_frames_and_then_their_tables(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "MOST_KEPT", 4)
    monkeypatch.setattr(search, "MOST_BYTES", 3500)
    results = search.Results(tmp_path)
    (tmp_path / "my notes").mkdir()
    folders = sorted(results.new_folder() for _ in range(6))
    for part in (folder / name for folder in folders for name in ("lossless", "frames")):
        part.mkdir()
        (part / "0").write_bytes(bytes(1000))
    results.trim()
    left = [sorted(x.name for x in folder.iterdir()) for folder in folders if folder.exists()]
    assert left == [[], [], ["frames"], ["frames", "lossless"]] and (tmp_path / "my notes").exists()
