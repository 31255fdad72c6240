"""Whatever native SDPA does with a call, the hook does too."""

import random
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import calls, faulty, random_calls
from support.calls import NATIVE
from torch.nn.attention import SDPBackend, sdpa_kernel


@pytest.fixture(params=["cpu", "described GPU"])
def hooked(request, public, enlist):
    if request.param != "cpu":
        enlist(faulty.Lossy())
    return public


def test_random_calls_give_natives_result_or_natives_error(hooked):
    seen = [random_calls.compare(random.Random(seed), "cpu", 0.03) for seed in range(1500)]
    assert seen.count("result") > 700 and seen.count("error") > 150


@pytest.mark.parametrize(
    "arguments",
    [
        lambda q: ((q, q), {}),
        lambda q: ((q, q, None), {}),
        lambda q: ((q, q, [1.0]), {}),
        lambda q: ((q, q, q, None, 0.0, False, 0.5), {}),
        lambda q: ((q, q, q), {"sm_scale": 1.0}),
        lambda q: ((q, q, q), {"scale": "1"}),
        lambda q: ((q, q, q), {"dropout_p": [0.0]}),
        lambda q: ((q, q, q), {"is_causal": 1}),
        lambda q: ((q, q, q), {"attn_mask": "none"}),
    ],
)
def test_a_callers_mistake_raises_type_error_even_after_a_right_call(hooked, arguments):
    q = calls.make().q
    F.scaled_dot_product_attention(q, q, q, is_causal=True)
    args, kwargs = arguments(q)
    for function in (NATIVE, F.scaled_dot_product_attention):
        with pytest.raises(TypeError):
            function(*args, **kwargs)


def test_nested_tensors_and_subclasses(hooked):
    class Tagged(torch.Tensor):
        pass

    q = calls.make(dtype="float32").q
    out = F.scaled_dot_product_attention(q.as_subclass(Tagged), q, q)
    assert type(out) is Tagged and torch.equal(out, NATIVE(q, q, q))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        nested = torch.nested.nested_tensor([q[0], q[0, :, :7]])
        ours, theirs = (
            F.scaled_dot_product_attention(nested, nested, nested),
            NATIVE(nested, nested, nested),
        )
    assert all(map(torch.equal, ours.unbind(), theirs.unbind()))


def test_autocast_with_mixed_dtypes(hooked):
    q = calls.make(dtype="float32").q
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = (f(q, q.bfloat16(), q) for f in (F.scaled_dot_product_attention, NATIVE))
    torch.testing.assert_close(ours, theirs, atol=0.05, rtol=0.03)


@pytest.mark.parametrize("lengths", [(8, 8), (4, 12)])
def test_causal_bias(hooked, lengths):
    from torch.nn.attention.bias import causal_lower_right

    q, k, v = calls.make(*lengths, dtype="float32").qkv
    mask = torch.ones(lengths, dtype=torch.bool).tril(lengths[1] - lengths[0])
    out = F.scaled_dot_product_attention(q, k, v, causal_lower_right(*lengths))
    torch.testing.assert_close(out, NATIVE(q, k, v, mask))


def test_multihead_attention(hooked):
    layer, x = torch.nn.MultiheadAttention(32, 4), torch.randn(6, 2, 32)
    ours = layer(x, x, x, need_weights=False)[0]
    assert sum(calls.counts().values()) == 1
    hooked.uninstall()
    assert torch.equal(ours, layer(x, x, x, need_weights=False)[0])


def self_attention(x: torch.Tensor) -> torch.Tensor:
    return F.scaled_dot_product_attention(x, x, x, is_causal=True) + 1


@pytest.mark.filterwarnings("ignore")
def test_torchscript_tracing_and_function_transforms(hooked):
    x = calls.make().q
    expected = NATIVE(x, x, x, is_causal=True) + 1
    assert torch.equal(torch.jit.script(self_attention)(x), expected)
    assert torch.equal(torch.jit.trace(self_attention, x, check_trace=False)(x), expected)
    torch.testing.assert_close(torch.vmap(self_attention)(x[None])[0], expected)


def test_a_callers_own_kernel_choice_is_honoured(hooked):
    call = calls.make()
    with sdpa_kernel(SDPBackend.MATH):
        assert torch.equal(calls.run(call), calls.run(call, NATIVE))
        in_math = calls.run(call, NATIVE)
    assert not torch.equal(in_math, calls.run(call, NATIVE))  # so the first assertion can fail


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compile_makes_one_graph_once_that_still_reaches_the_kernel(enlist, backend):
    from torch._dynamo.testing import CompileCounterWithBackend
    from torch._inductor import config

    kernel, x = enlist(faulty.Lossy()), calls.make().q
    calls.configure(backend="sage")
    torch._dynamo.reset()
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(self_attention, backend=counter, fullgraph=True)
    # Trying out the processor's vector instructions and starting a pool would take half a minute.
    with config.patch({"cpp.vec_isa_ok": False, "compile_threads": 1}):
        outputs = [compiled(x) for _ in range(3)]
    assert (counter.frame_count, kernel.calls) == (1, 3)
    torch.testing.assert_close(outputs[-1], self_attention(x))
    calls.configure(backend="sdpa")
    torch.testing.assert_close(compiled(x), NATIVE(x, x, x, is_causal=True) + 1)
    assert counter.frame_count == 1


def test_a_function_kept_from_before_uninstall_compiles_to_torchs_own(enlist, public):
    kernel, x = enlist(faulty.Lossy()), calls.make().q
    calls.configure(backend="sage")
    kept = torch.nn.functional.scaled_dot_product_attention
    public.uninstall()
    torch._dynamo.reset()
    compiled = torch.compile(lambda x: kept(x, x, x), backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(x), NATIVE(x, x, x)) and kernel.calls == 0


def test_compiled_gradients_equal_natives(hooked):
    torch._dynamo.reset()
    x = calls.make(dtype="float32").q.requires_grad_()
    compiled = torch.compile(self_attention, backend="aot_eager", fullgraph=True)
    ours, theirs = (
        torch.autograd.grad(out.sum(), x)[0]
        for out in (compiled(x), NATIVE(x, x, x, is_causal=True))
    )
    torch.testing.assert_close(ours, theirs)


def test_threads_keep_their_own_choice(enlist, public):
    enlist(faulty.Lossy())
    call, together, lossy = calls.make(), threading.Barrier(2), {}

    def work(backend):
        with public.use(backend):
            together.wait()
            lossy[backend] = {calls.error(calls.run(call), call) > 0.005 for _ in range(50)}

    threads = [threading.Thread(target=work, args=(name,)) for name in ("sage", "sdpa")]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert lossy == {"sage": {True}, "sdpa": {False}}


def test_a_transformers_model_is_routed_and_unchanged(public):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    config = transformers.LlamaConfig(
        vocab_size=99, num_hidden_layers=2, eos_token_id=None, **sizes
    )
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.arange(9)[None]
    routed = model.generate(prompt, max_new_tokens=20, do_sample=False)
    assert [(row["q_len"], row["count"]) for row in calls.rows()] == [(9, 2), (1, 38)]
    public.uninstall()
    assert torch.equal(routed, model.generate(prompt, max_new_tokens=20, do_sample=False))


def test_a_diffusers_attention_block_reaches_the_kernel(enlist):
    processors = pytest.importorskip("diffusers.models.attention_processor")
    kernel = enlist(faulty.Lossy())
    with torch.no_grad():
        processors.Attention(128, heads=2, dim_head=64).bfloat16()(
            torch.randn(1, 32, 128).bfloat16()
        )
    assert kernel.calls == 1
