"""The measures, against values worked out from their definitions."""

import math

import pytest
import torch

pytest.importorskip("kornia")
from attention_router.messages.message import said_by
from attention_router.runtime.trials import metrics as side_by_side

CPU = torch.device("cpu")


def compare(reference, candidate, *sounds):
    return side_by_side.compare((reference, candidate), sounds or (None, None), CPU, max)


def sound(waveform, rate=8000):
    return {"waveform": waveform.view(1, 1, -1), "sample_rate": rate}


def test_flat_frames_have_the_figures_of_the_definitions():
    reference = torch.full((4, 16, 24, 3), 0.5)
    candidate = reference.clone()
    candidate[2] = 0.6
    tone = torch.arange(800.0).sin()
    _, found, _ = compare(reference, candidate, sound(tone), sound(tone * 1.1))
    luminance = (2 * 0.5 * 0.6 + 1e-4) / (0.5**2 + 0.6**2 + 1e-4)
    expected = {"psnr": 10 * math.log10(4 / 0.01), "ssim": (3 + luminance) / 4, "audio_snr": 20}
    assert (found.pop("non_finite"), found.pop("sharpness")) == (False, None)
    assert found == pytest.approx({**expected, "worst_frame": 2, "frames": 4}, abs=1e-3)


def test_sharpness_falls_with_blur_but_not_with_another_take():
    take, other = torch.rand(2, 3, 64, 64, 3, generator=torch.Generator().manual_seed(0))
    blurred = (take + take.roll(1, 1) + take.roll(1, 2) + take.roll((1, 1), (1, 2))) / 4
    shares = [compare(take, each)[1]["sharpness"] for each in (other, take / 2, blurred)]
    assert shares[:2] == pytest.approx([1, 0.25], rel=0.05) and shares[2] < 0.2
    other[0] = take[0]
    other[2] = 1 - take[2].round()
    assert "Frame 3 of 3" in str(compare(take, other)[2])


@pytest.mark.parametrize("shape", [(2, 32, 32, 3), (1, 1, 1, 3), (1, 4, 7, 4), (1, 13, 9, 1)])
def test_only_identical_frames_have_no_psnr_and_nan_is_named(shape):
    frames = torch.rand(shape) / 2 + 0.25
    assert [compare(frames, frames.clone())[1][key] for key in ("psnr", "ssim")] == [None, 1]
    for other in (frames * 0, frames * math.nan):
        sheet, found, words = compare(other, frames * math.nan)
        assert (found["psnr"], found["ssim"], found["non_finite"]) == (0, 0, True)
        assert "candidate: " in str(words) and "NaN" in str(words) and "identical" not in str(words)
    assert sheet.isfinite().all() and sheet.shape[1] % 2 == sheet.shape[2] % 2 == 0


@pytest.mark.parametrize("change", [1e-30, 1e-4, 50.0, 1e30, -2.0, math.inf, math.nan])
@pytest.mark.parametrize("level", [0.0, 2.0])
def test_one_value_that_differs_is_never_called_identical(level, change):
    frames, tone = torch.full((3, 16, 16, 3), level), torch.full((50,), level)
    others = frames.clone(), tone.clone()
    others[0][1, 5, 5, 0] = others[1][7] = change
    _, found, words = compare(frames, others[0], sound(tone), sound(others[1]))
    assert all(math.isfinite(found[key]) for key in ("psnr", "ssim", "audio_snr"))
    assert "identical" not in str(words) and found["non_finite"] != math.isfinite(change)


def test_the_sheet_has_both_and_their_difference_each_under_a_label():
    reference, candidate = torch.rand(2, 3, 40, 200, 3)
    labels, panels = compare(reference, candidate)[0].tensor_split([-40], 1)
    difference = ((reference - candidate).abs() * 4).clamp(max=1)
    assert torch.equal(panels, torch.cat((reference, candidate, difference), 2))
    assert len({label.sum().item() for label in labels[0].chunk(3, 1)} - {0}) == 3


def test_a_long_clip_is_shown_smaller_and_measured_whole(monkeypatch):
    clips = torch.rand(2, 6, 200, 400, 3)
    whole = compare(*clips)
    monkeypatch.setattr(side_by_side, "MOST_BYTES", whole[0].nbytes // 4)
    sheet, found, _ = compare(*clips)
    assert found == whole[1] and sheet.nbytes < whole[0].nbytes / 3


FRAMES, TONE = torch.zeros(2, 8, 12, 3), torch.ones(100)


@pytest.mark.parametrize(
    ("given", "code", "candidate"),
    [
        ((FRAMES[:, :, :8],), "compare.sizes", "8 x 8"),
        ((FRAMES[:1],), "compare.lengths", 1),
        ((FRAMES[..., :1],), "compare.channels", 1),
        ((FRAMES[:0],), "compare.not_images", None),
        ((FRAMES, sound(TONE), None), "compare.one_sound", None),
        ((FRAMES, sound(TONE), sound(TONE[:50])), "compare.sounds", ...),
        ((FRAMES, sound(TONE), sound(TONE, 44100)), "compare.sounds", ...),
    ],
)
def test_what_cannot_be_compared_is_named(given, code, candidate):
    with pytest.raises(ValueError) as raised:
        compare(FRAMES, *given)
    said = said_by(raised.value)
    assert said.code == code and candidate in (said.values.get("candidate"), ...)
