"""Captured calls, and the `replay` command that runs them."""

import pytest
import torch
from attention_router.runtime import tools
from attention_router.runtime.guards import capture
from safetensors.torch import save
from support import calls, faulty, pack


def failing_call(enlist, **sizes):
    enlist(faulty.DividesByChannelPeak())
    call = calls.make(**sizes)
    call.v[0, -1, :, 3] = 0
    return call


def test_nothing_is_captured_unless_asked(enlist, home):
    calls.run(failing_call(enlist))
    assert not (home / "captures").exists()


def test_a_capture_keeps_the_failing_head_within_its_cap_and_replays(enlist, home):
    call = failing_call(enlist, q_len=1024, heads=8)
    calls.configure(capture_failures=True, capture_max_mb=1)
    calls.run(call)
    (file,) = (home / "captures").iterdir()
    loaded, _ = capture.load(file, torch.device("cpu"))
    assert file.stat().st_size <= 2**20 and torch.equal(loaded.v, call.v[:, -1:])
    results = {name: result for name, _, result in tools.on_every_backend(calls.router(), loaded)}
    assert results == {"sdpa": "right", "sage": "WRONG: the result holds NaN or infinity"}
    printed = pack.command("replay", file)
    assert printed.returncode == 0 and "Captured reason: it made a NaN" in printed.stdout


@pytest.mark.parametrize("content", [None, b"", b"not a tensor file", "weights"])
def test_replay_names_the_cause_for_other_files(tmp_path, content):
    file = tmp_path / "call.safetensors"
    if content is not None:
        file.write_bytes(save({"weight": torch.ones(1)}) if content == "weights" else content)
    with pytest.raises(ValueError, match=r"call\.safetensors cannot be replayed: ."):
        capture.load(file, torch.device("cpu"))


@pytest.mark.parametrize("options", ["[" * 100_000, "[]", '{"causal": [], "scale": {}}'], ids=len)
def test_replay_names_the_cause_for_spoilt_options(tmp_path, options):
    tensors = {name: torch.ones(1, 1, 2, 8) for name in "qkv"}
    (file := tmp_path / "call").write_bytes(save(tensors, {"format": "1", "options": options}))
    with pytest.raises(ValueError, match=r"cannot be replayed: ."):
        capture.load(file, torch.device("cpu"))


def test_replay_does_not_call_a_backend_wrong_for_inputs_that_hold_nan(enlist):
    enlist(faulty.Lossy())
    call = calls.make()
    call.v[0, 0, 0, 0] = float("nan")
    assert {row[2][:10] for row in tools.on_every_backend(calls.router(), call)} == {"not judged"}


def test_an_input_that_holds_nan_is_not_taken_for_an_altered_one():
    call = calls.make()
    call.v[0, 0, 0, 0] = float("nan")
    assert pack.module("runtime.calls.reference").verify(lambda x: x.q, call).trouble == ""
