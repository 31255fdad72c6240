"""WanVideoSampler's later inputs, which the release of the pack in the host tests lacks."""

from types import SimpleNamespace

import pytest
import torch
from attention_router.runtime.comfy import steps

TIMESTEPS = torch.tensor([1000, 900, 700, 400])
LOW_NOISE = {
    "sample_scheduler": SimpleNamespace(all_timesteps=TIMESTEPS),
    "timesteps": TIMESTEPS[2:],
}


class Model(torch.nn.Module):
    def forward(self, inputs, current_step=None):
        schedule = steps.schedule_in({name: [value] for name, value in inputs.items()})
        return steps.pack_step(schedule, 0)


@pytest.mark.parametrize(
    ("inputs", "denoised"),
    [
        ({"steps": 4, "scheduler": "euler"}, 0.25),
        ({"steps": 4, "start_step": 2}, 0.75),
        ({"steps": 30, "sigmas": torch.linspace(1, 0, 6)}, 0.2),
        ({"steps": 10, "denoise_strength": 0.5}, 0.55),
        ({"scheduler": LOW_NOISE}, 0.75),
        ({"sampler_inputs": {"steps": 8, "start_step": 3, "seed": 1}}, 0.5),
    ],
)
def test_the_second_step_is_placed_in_the_whole_denoising(inputs, denoised):
    assert Model()(inputs, current_step=1).denoised == pytest.approx(denoised)
    assert Model()(inputs) is None


@pytest.mark.parametrize(
    "inputs", [{}, {"steps": 0}, {"steps": 4, "start_step": 0.9}, {"scheduler": {}}, {"steps": "x"}]
)
def test_inputs_that_do_not_say_give_no_step(inputs):
    assert Model()(inputs, current_step=1) is None
