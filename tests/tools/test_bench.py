"""Which shapes of the last run the `bench` command takes."""

import json

import pytest
import torch
from support import calls, described


@pytest.mark.parametrize(
    "change",
    [{"batch": "x"}, {"heads": -2}, {"kv_heads": 3}, {"dtype": "load"}, {"mask": 1}, {"more": 1}],
    ids=str,
)
def test_a_spoilt_shape_of_the_last_run_is_left_out(public, home, change):
    calls.run(calls.make())
    calls.router().last_run.save()
    content = json.loads((home / "last-run.json").read_text())
    (shape,) = content["entries"]["shapes"]
    content["entries"]["shapes"] = [shape | change, shape, 5]
    (home / "last-run.json").write_text(json.dumps(content))
    assert [vars(each) for each in described.restart().last_run.shapes()] == [shape]


def test_a_call_that_torch_refused_is_not_benchmarked(public):
    x = torch.zeros(1, 1, 8, 8, dtype=torch.float8_e4m3fn)
    with pytest.raises(RuntimeError):
        torch.nn.functional.scaled_dot_product_attention(x, x, x)
    assert calls.rows() == calls.router().last_run.shapes() == []
