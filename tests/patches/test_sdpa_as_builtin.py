"""The stand-in as torch's machinery meets it: compiled, traced, pickled and intercepted."""

import copy
import io
import json
import pickle
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support import calls, faulty, pack
from support.calls import NATIVE
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=["cpu", "described GPU"])
def hooked(request, public, enlist):
    torch._dynamo.reset()
    return enlist(faulty.Lossy()) if request.param != "cpu" else None


def self_attention(x):
    return F.scaled_dot_product_attention(x, x, x)


@pytest.mark.slow
def test_torchs_own_samples_agree_with_and_without_install():
    pytest.importorskip("expecttest")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    command = [sys.executable, "-m", "support.opinfo", device]
    done = subprocess.run(command, cwd=pack.ROOT / "tests", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads(done.stdout.splitlines()[-1])
    assert found["differing"] == [] and found["routed"] == found["samples"] > 100


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("tokens_first", [False, True])
def test_a_compiled_call_has_the_strides_of_an_eager_one(hooked, backend, dynamic, tokens_first):
    x = calls.make(8, batch=2).q
    x = x if tokens_first else x.contiguous()
    compiled = torch.compile(self_attention, backend=backend, fullgraph=True, dynamic=dynamic)
    assert compiled(x).stride() == self_attention(x).stride()
    assert hooked is None or hooked.calls == 2


@pytest.mark.skipif(torch.__version__ < "2.5", reason="its CPU kernel gives tokens first")
def test_a_compiled_result_can_be_viewed(public):
    viewed = torch.compile(lambda q: self_attention(q).view(4, 8, 64), backend="eager")
    assert viewed(torch.randn(2, 2, 8, 64)).shape == (4, 8, 64)


def test_compiled_derivatives_equal_natives(hooked, public):
    x = calls.make(8, dtype="float32").q.contiguous()

    def forward_mode(x):
        return torch.func.jvp(self_attention, (x,), (x,))[1]

    def backward_mode(x):
        return torch.func.grad(lambda x: self_attention(x).square().sum())(x)

    functions = (forward_mode, backward_mode)
    with sdpa_kernel(SDPBackend.MATH):  # no other kernel has forward derivatives
        ours = [torch.compile(f, backend="eager", fullgraph=True)(x) for f in functions]
        public.uninstall()
        torch.testing.assert_close(ours, [function(x) for function in functions])


@pytest.mark.parametrize("options", [{}, {"pre_dispatch": True}, {"tracing_mode": "fake"}], ids=str)
def test_make_fx_records_torchs_operator_and_no_guard(hooked, options):
    x, other = calls.make().q, calls.make(seed=1).q
    self_attention(x)
    graph = make_fx(self_attention, **options)(x)
    assert torch.equal(graph(other), NATIVE(other, other, other)) and calls.demotions() == []
    assert hooked is None or hooked.calls == 1


class Holder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = F.scaled_dot_product_attention

    def forward(self, x):
        return self.attend(x, x, x)


def test_fx_and_export_give_graphs_that_stand_alone(hooked, public):
    x = calls.make().q
    traced, exported = torch.fx.symbolic_trace(Holder()), torch.export.export(Holder(), (x,))
    assert "attention_router" not in traced.code + str(exported.graph)
    public.uninstall()
    assert all(torch.equal(f(x), NATIVE(x, x, x)) for f in (traced, exported.module()))


def test_a_module_that_holds_it_can_be_pickled_copied_and_scripted(public):
    model, x, saved = Holder(), calls.make().q, io.BytesIO()
    assert pickle.loads(pickle.dumps(model)).attend is model.attend is copy.deepcopy(model).attend
    assert torch.equal(torch.jit.script(model)(x), NATIVE(x, x, x))
    torch.save(model, saved)
    public.uninstall()
    assert torch.load(io.BytesIO(saved.getvalue()), weights_only=False).attend is NATIVE


def test_it_equals_the_builtin_and_itself_and_nothing_else(public):
    ours = F.scaled_dot_product_attention
    assert [ours == other for other in (NATIVE, ours, F.softmax)] == [True, True, False]


def test_as_a_class_attribute_it_takes_no_self(public):
    x, holder = calls.make().q, type("Holder", (), {"attend": F.scaled_dot_product_attention})()
    assert torch.equal(holder.attend(x, x, x), NATIVE(x, x, x))


@pytest.mark.parametrize(
    "knows_it_by",
    [
        lambda before, after: lambda func: func is F.scaled_dot_product_attention,
        lambda before, after: {before: None}.__contains__,
        lambda before, after: {after: None}.__contains__,
    ],
    ids=["identity", "a table made before install", "a table made after"],
)
def test_subclasses_and_modes_that_intercept_it_get_the_call(public, knows_it_by):
    is_sdpa, x = knows_it_by(NATIVE, F.scaled_dot_product_attention), calls.make().q

    def intercept(_, func, types, args=(), kwargs=None):
        return (len(args), kwargs["scale"]) if is_sdpa(func) else None

    subclass = type("Sub", (torch.Tensor,), {"__torch_function__": classmethod(intercept)})
    tagged, expected = x.as_subclass(subclass), (3, 2.0)
    assert F.scaled_dot_product_attention(x, x, tagged, None, scale=2.0) == expected
    assert F.scaled_dot_product_attention(x, x, x, tagged, scale=2.0) == expected
    with type("Mode", (TorchFunctionMode,), {"__torch_function__": intercept})():
        assert F.scaled_dot_product_attention(x, x, x, None, scale=2.0) == expected


def test_under_a_mode_that_passes_calls_on_they_still_reach_the_kernel(enlist):
    kernel, x = enlist(faulty.Lossy()), calls.make().q
    with torch.device("cpu"):
        self_attention(x)
    assert kernel.calls == 1


def test_jagged_tensors(public):
    pieces = [torch.randn(length, 2, 8) for length in (3, 5)]
    x = torch.nested.nested_tensor(pieces, layout=torch.jagged).transpose(1, 2)
    assert torch.equal(self_attention(x).values(), NATIVE(x, x, x).values())
