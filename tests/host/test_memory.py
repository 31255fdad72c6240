"""Running out of memory, and other vendors' GPUs, in a real ComfyUI."""

import pytest
from attention_router.messages.message import say
from support import graphs
from support.graphs import link, script
from support.server import PromptFailed

FULL = "raise torch.cuda.OutOfMemoryError('CUDA out of memory')"
START = """
import pytest
from support import calls, described, faulty
described.patches = getattr(described, "patches", None) or pytest.MonkeyPatch()
described.patches.undo()
"""
OWN_FUNCTION = """
import comfy.ldm.modules.attention as attention
from support import calls, described, faulty, pack
ran, q = [], torch.randn(1, 96, 4 * 64).half()
exact = attention.attention_pytorch(q, q, q, 4)
def int8_attention(q, k, v, scale=None, attn_mask=None):
    ran.append(q.shape[1])
    if "fails" in ran:
        raise RuntimeError("HIP error: invalid device function")
    return calls.NATIVE(q, k, v, attn_mask, scale=scale)
described.patches.setattr(attention.comfy_kitchen, "int8_attention", int8_attention)
def on_default(function):
    calls.api.uninstall()
    hook = pack.module("runtime.comfy.attention").OptimizedAttention
    described.patches.setattr(hook, "_hosts_default", lambda _: function)
    described.start([], kind="rocm")
"""


@pytest.fixture(autouse=True)
def on_gpu(described):
    described.run_code(f"{START}described.start([], memory=8 * 2**30)")
    yield
    described.run_code(f"{START}described.start([])")


def with_room_for(comfy, scores):
    code = f"""
def native(q, k, *args, **kwargs):
    if q[..., 0].numel() * k.shape[2] > {scores}:
        {FULL}
    return calls.NATIVE(q, k, *args, **kwargs)
described.patches.setattr(faulty.sdpa, "NATIVE", native)
"""
    comfy.run_code(START + code)


def result_of(comfy, code):
    return comfy.run({"code": script(code), "out": graphs.inspect("code")})["out"]["seen"][0][
        "value"
    ]


def failure_of(comfy, graph):
    with pytest.raises(PromptFailed):
        comfy.run(graph)
    report = comfy.report()
    assert report["verdict"]["severity"] == "error"
    return report["findings"][0]


def test_a_sampler_survives_in_slices_and_the_report_says_so(described):
    with_room_for(described, 100)
    assert described.run(graphs.wan())["out"]["seen"][0]["finite"]
    report = described.report()
    assert (
        "in-slices:sampler" in report["run"]["findings"] and report["verdict"]["severity"] != "ok"
    )


def test_out_of_memory_in_attention_names_the_call_and_this_workflows_sizes(described):
    with_room_for(described, 0)
    found = failure_of(described, graphs.wan(width=272, frames=9))
    assert str(say("memory.cause.sliced", call="|")).split("|")[1] in found["summary"]
    latent = "Empty HunyuanVideo 1.0 Latent"
    assert str(say("memory.fix.lower", name="length", node=latent, value=9)) in found["fix"]
    assert "272" in found["fix"] and "batch_size" not in found["fix"]


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (FULL, say("memory.cause.elsewhere")),
        (
            f"try:\n    {FULL}\nexcept Exception:\n    raise ValueError",
            say("memory.cause.elsewhere"),
        ),
        (
            "import comfy.ldm.modules.attention as a\n"
            "q = torch.zeros(1, 1, 1).expand(1, 2**24, 1)\n"
            "a.attention_basic(q, q, q, 1)",
            say("memory.cause.own_attention", pack="|"),
        ),
    ],
    ids=["elsewhere", "wrapped", "attention of its own"],
)
def test_out_of_memory_outside_the_router_says_whether_attention_was_the_cause(
    described, code, cause
):
    found = failure_of(described, {"code": script(code), "out": graphs.inspect("code")})
    assert str(cause).split("|")[-1] in found["summary"] and found["fix"]


def test_a_vae_is_told_to_tile(described):
    vae = f"class Vae:\n    def decode(self, _): {FULL}\nresult = Vae()"
    decode = "VAEDecode", {"samples": link("latent"), "vae": link("vae")}
    graph = graphs.wan(vae=script(vae), decode=decode, out=graphs.inspect("decode"))
    assert "VAE Decode (Tiled)" in failure_of(described, graph)["fix"]


COUNTER = """
from support import clocked
clocked.start(described.patches, clocked.Sage)
described.peak, described.resets = 2**30, []
calls.router().hardware.peak_vram = lambda: described.peak
described.patches.setattr(torch.cuda, "is_initialized", lambda: True)
described.patches.setattr(torch.cuda, "reset_peak_memory_stats", described.resets.append)
"""


def test_peaks_come_from_torchs_counter_which_is_never_reset(described):
    def peaks(*steps):
        """Each node sets the counter to these GB in turn, with attention between them."""
        graph, inputs = {}, {}
        for number, values in enumerate(steps):
            moves = [f"described.peak = {value} * 2**30" for value in values]
            code = "\ncalls.run(calls.make())\n".join(moves)
            graph[f"n{number}"] = script(f"from support import calls, described\n{code}", **inputs)
            inputs = {"value": link(f"n{number}")}
        described.run(graph | {"out": graphs.inspect(f"n{number}")})
        vram = described.report()["vram"]
        return vram["summary"], {each["node_id"]: each["size"] for each in vram["nodes"]}

    described.run_code(START + COUNTER)
    try:
        rising = peaks([2], [5], [])
        again = peaks([], [])
        with_resets = peaks([4, 3])
        resets = described.evaluate("from support import described; result = described.resets")
    finally:
        described.run_code(START + "described.api.start_over(described.Router()).hooks.install()")
    assert rising == ("Peak VRAM: 5.0 GB, in TestScript #n1", {"n1": "5.0 GB", "n0": "2.0 GB"})
    assert again == ("Peak VRAM: at most 5.0 GB", {})
    assert with_resets[1] == {"n0": "at least 4.0 GB"} and resets == []


@pytest.mark.parametrize("frees_early", [False, True])
def test_an_override_that_could_free_its_inputs_is_told_what_the_guard_costs(
    described, frees_early
):
    code = f"""
    import comfy.ldm.modules.attention as attention
    override = lambda _, q, *args, **kwargs: q
    if {frees_early}:
        override.container_function = lambda q, *args, **kwargs: q.take()
    held = [attention.AttentionTensorContainer(torch.zeros(1, 2048, 256)) for _ in range(3)]
    options = {{"optimized_attention_override": override}}
    attention.optimized_attention(*held, 2, transformer_options=options)
    """
    result_of(described, code)
    notes = [x["summary"] for x in described.report()["findings"] if "held-inputs" in x["id"]]
    assert ["6 MB" in each for each in notes] == [True] * frees_early


@pytest.mark.parametrize("is_compiled", [False, True])
def test_on_amd_kitchens_flag_runs_comfyuis_function_until_it_raises(described, is_compiled):
    code = f"""{OWN_FUNCTION}
on_default(attention.attention_comfy_kitchen_int8)
described.patches.setattr(calls.router().host, "launch_backend", "kitchen")
ours = next(x for x in calls.api.current().hooks._all if x.name == "optimized_attention").ours
model = lambda q: ours(q, q, q, 4)
model = torch.compile(model, backend="eager", fullgraph=True) if {is_compiled} else model
outs = [model(q), ran.append("fails") or model(q)]
is_right = all(torch.allclose(out, exact, atol=2e-3) for out in outs)
result = [is_right, ran, calls.counts()]
"""
    result = result_of(described, code)
    assert result[:2] == [True, [4, "fails", 4]] and result[2]["sdpa"] == 1
    assert "chosen-backend:kitchen" not in [x["id"] for x in described.report()["findings"]]


def test_on_amd_cores_kitchen_node_runs_in_slices_since_its_inputs_are_kept(described):
    code = f"""{OWN_FUNCTION}
described.start([], kind="rocm")
host_call = pack.module("runtime.comfy.overrides")
described.patches.setattr(host_call, "SLICING", host_call.SLICING._replace(from_bytes=0, smallest_budget=0))
patcher = type("Patcher", (), {{"model_options": {{"transformer_options": {{}}}}}})()
comfy.model_patcher.ModelPatcher.set_model_optimized_attention(patcher, attention.attention_comfy_kitchen_int8)
held = [attention.AttentionTensorContainer(q) for _ in range(3)]
out = attention.optimized_attention(*held, 4, **patcher.model_options)
result = [torch.allclose(out, exact, atol=2e-3), ran, [each.tensor for each in held]]
"""  # noqa: E501
    assert result_of(described, code) == [True, [1, 1, 1, 1], [None] * 3]
