"""Whichever private name torch removes or changes, the pack loads and attention is right."""

import json
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from attention_router.kernels import torch_compat
from support import described, pack

pytestmark = pytest.mark.slow


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
@pytest.mark.parametrize("how", ["removed", "changed"])
def test_each_name_in_turn(how):
    paths = [path for path, name in torch_compat.NAMES.items() if name.fits]
    command = [sys.executable, "-m", "support.changed_torch", how, *paths]
    done = subprocess.run(command, cwd=pack.ROOT / "tests", capture_output=True, text=True)
    found = dict(map(json.loads, done.stdout.splitlines()))
    assert len(paths) > 15 and list(found) == paths, done.stderr
    for path, outcome in found.items():
        feature = torch_compat.NAMES[path].feature
        if "_register_builtin" in path:
            assert outcome["warnings"] and not outcome["routed"]
        else:
            assert bool(outcome["warnings"]) == bool(feature), (path, outcome)
            assert outcome["routed"] == (feature != torch_compat.ROUTING), (path, outcome)
        # It cannot be tried without a GPU, where the self-test then fails.
        assert outcome["noticed"] or (how, path) in {
            ("changed", "_scaled_dot_product_cudnn_attention")
        }, path


@pytest.mark.parametrize("change", [None, lambda *_: 1 / 0, lambda *_: 5])
def test_cudas_names_are_taken_only_if_they_agree_with_the_public_ones(monkeypatch, change):
    monkeypatch.setattr(torch_compat, "NAMES", {})
    monkeypatch.setattr(torch_compat, "_public_raw_stream", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    for ours, its in (("raw_stream", "getCurrentRawStream"), ("current_device", "getDevice")):
        monkeypatch.setattr(torch_compat, ours, None)
        monkeypatch.setattr(torch._C, f"_cuda_{its}", change, raising=False)
    torch_compat.bind_cuda(0)
    assert (torch_compat.raw_stream(0), torch_compat.current_device()) == (0, 0)


class InCond(torch.nn.Module):
    def forward(self, x):
        attend = lambda x: F.scaled_dot_product_attention(x, x, x).contiguous()  # noqa: E731
        return attend(x) + torch.cond(x.sum() > 0, attend, lambda x: x.clone(), (x,))


@pytest.mark.skipif(torch.__version__ < "2.12", reason="its is_exporting is true in any compile")
@pytest.mark.parametrize("strict", [False, True])
def test_without_the_flag_an_export_has_no_operator_of_ours_and_a_compile_has(monkeypatch, strict):
    monkeypatch.setattr(torch_compat, "_has_export_flag", False)
    described.start([])
    x, graphs = torch.ones(1, 2, 8, 16), []
    exported = torch.export.export(InCond(), (x,), strict=strict).graph_module
    assert "attention_router" not in exported.print_readable(print_output=False)
    torch.compile(InCond(), backend=lambda graph, _: graphs.append(graph) or graph)(x)
    assert "attention_router" in graphs[0].code


DEFERRED = """
import sys, torch
from support import pack
pack.module("kernels.torch_compat").defer_dynamo()
import torch._dynamo
@torch.library.custom_op("test::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2
assert twice(torch.ones(1)) == 2 and "torch._dynamo.config" not in sys.modules
{}
assert torch.compile(lambda x: x + 1, backend="eager", fullgraph=True)(torch.ones(1)) == 2
"""


@pytest.mark.parametrize(
    "use", ["", "import torch._dynamo.utils", "from torch._dynamo import config"]
)
def test_dynamo_is_not_loaded_for_a_custom_operator_but_is_for_any_real_use(use):
    subprocess.run(
        [sys.executable, "-c", DEFERRED.format(use)], cwd=pack.ROOT / "tests", check=True
    )
