"""The hooks inside a real ComfyUI, alone and beside other packs."""

import json
from contextlib import nullcontext
from functools import cache

import pytest
from support import graphs, pack
from support.graphs import link, sampler, script, select
from support.server import Server
from support.shown import content_of

IMPORTS = """
import attention_router as router, comfy.ops, comfy.samplers, sys
import comfy.ldm.modules.attention as attention, comfy.ldm.wan.model as wan
"""


def evaluate(comfy, code):
    return comfy.evaluate(IMPORTS + code)


def live_report(comfy):
    """For a server of one test, where examining the toolchain would take most of the time."""
    words = "from attention_router.messages.message import in_words"
    return comfy.evaluate(
        f"from support import calls; {words}; result = in_words(calls.live_report())"
    )


def total(comfy):
    return sum(call["count"] for call in comfy.report()["calls"])


def summaries(comfy, prefix):
    return " ".join(f["summary"] for f in comfy.report()["findings"] if f["id"].startswith(prefix))


@pytest.fixture
def restored(comfy):
    evaluate(comfy, "router.saved = F.scaled_dot_product_attention, wan.optimized_attention")
    yield comfy
    evaluate(
        comfy,
        "F.scaled_dot_product_attention = router.saved[0]\n"
        "attention.optimized_attention = wan.optimized_attention = router.saved[1]",
    )


def test_it_starts_in_one_line_with_every_hook_active(comfy):
    (line,) = [line for line in comfy.log().splitlines() if "Attention Router 1" in line]
    assert "as there is no NVIDIA GPU" in line
    report = comfy.report()
    assert {hook["state"] for hook in report["hooks"]} == {"active"}
    assert summaries(comfy, "hook-skipped") == ""
    assert report["cudnn"]["enabled"] is False and report["environment"]["comfyui"]


@cache
def printed_by_the_doctor():
    return pack.command("doctor", "--json").stdout


def test_route_node_and_command_give_the_same_report(comfy):
    ui = comfy.run(graphs.wan(out=graphs.diagnostics("sampler")))["out"]
    routed, shown = comfy.report(), content_of(ui)
    printed = json.loads(printed_by_the_doctor())
    assert 0 < shown["times"].pop("run") <= routed["times"].pop("run")
    assert shown == routed and "| KSampler |" in ui["text"][0]
    assert printed.keys() == routed.keys() and printed["backends"] == routed["backends"]
    assert printed["environment"] == {**routed["environment"], "comfyui": None}


@pytest.mark.parametrize(
    "flags", [("--cpu",), ("--cpu", "--use-pytorch-cross-attention")], ids=" ".join
)
def test_cpu_output_is_bit_identical_with_and_without_the_pack(comfy, tmp_path, flags):
    decode = ("VAEDecode", {"samples": link("sampler"), "vae": link("vae")})
    nodes = {"sampler": sampler(seed=1), "vae": ("TestVae", {}), "decode": decode}
    graph = graphs.wan(32, 32, 1, **nodes, out=graphs.inspect("decode"))
    digests = []
    for router in (False, True):
        is_running = router and len(flags) == 1
        server = (
            Server(comfy.checkout, tmp_path / str(router), flags, router, warm=True)
            if not is_running
            else nullcontext(comfy)
        )
        with server as running:
            (seen,) = running.run(graph)["out"]["seen"]
            digests.append(seen["digest"])
            if router:
                deciders = {call["decided_by"] for call in live_report(running)["calls"]}
    assert seen["finite"] and digests[0] == digests[1]
    assert deciders == {"setting" if len(flags) == 1 else f"launch flag {flags[1]}"}


def test_the_whole_contract_of_optimized_attention_is_kept(comfy):
    code = """
import itertools
q, k, v = torch.randn(3, 2, 6, 32)
masks = [None, torch.randn(6, 6), torch.randn(2, 6, 6), torch.rand(2, 1, 6, 6) > 0.2]
result = []
for mask, skip, skip_out in itertools.product(masks, (False, True), (False, True)):
    inputs = [x.view(2, 6, 4, 8).transpose(1, 2) if skip else x for x in (q, k, v)]
    options = dict(mask=mask, skip_reshape=skip, skip_output_reshape=skip_out)
    with router.use("sdpa"):
        ours = wan.optimized_attention(*inputs, 4, **options)
    result.append(torch.equal(ours, attention.attention_pytorch(*inputs, 4, **options)))
if hasattr(attention, "AttentionTensorContainer"):
    options = dict(scale=0.2, enable_gqa=True)
    held = [attention.AttentionTensorContainer(x) for x in (q, k[..., :16], v[..., :16])]
    with router.use("sdpa"):
        ours = wan.optimized_attention(*held, 4, **options)
    theirs = attention.attention_pytorch(q, k[..., :16], v[..., :16], 4, **options)
    result.append(torch.equal(ours, theirs) and held[0].tensor is None)
"""
    results = evaluate(comfy, code)
    assert len(results) >= 16 and all(results)


def test_an_unknown_keyword_leaves_the_call_to_the_host(comfy):
    evaluate(
        comfy,
        "x = torch.ones(1, 4, 8)\n"
        "with router.use('sdpa'): wan.optimized_attention(x, x, x, 1, window=3)",
    )
    (call,) = comfy.report()["calls"]
    assert (call["backend"], call["decided_by"]) == ("comfy", "model")


def test_it_compiles_to_one_graph_through_the_hosts_wrapper(comfy):
    code = """
graphs = []
def backend(graph, inputs):
    graphs.append(graph)
    return graph.forward
def model(x):
    y = wan.optimized_attention(x, x, x, 2, transformer_options={})[None]
    return F.scaled_dot_product_attention(y, y, comfy.ops.scaled_dot_product_attention(y, y, y))
def small(x):
    y = x[None]
    return F.scaled_dot_product_attention(y, y, comfy.ops.scaled_dot_product_attention(y, y, y))
x = torch.randn(1, 8, 16)
compiled = torch.compile(small, backend=backend, fullgraph=True)
result = [torch.allclose(compiled(x), small(x)) for _ in range(3)] + [len(graphs)]
result.append(torch.allclose(torch.compile(model, backend="eager")(x), model(x), atol=1e-5))
"""
    assert evaluate(comfy, code) == [True, True, True, 1, True]


def test_uninstall_restores_every_holder_and_install_twice_is_harmless(comfy):
    code = """
def holders():
    names = ("optimized_attention", "optimized_attention_masked", "optimized_attention_for_device",
             "scaled_dot_product_attention", "calc_cond_batch")
    modules = [m for m in list(sys.modules.values()) if type(m) is type(sys)]
    found = [vars(m).get(n) for m in modules for n in names]
    files = [f.__code__.co_filename for f in found if hasattr(f, "__code__")]
    return sum("custom_nodes" in file for file in files) + sum("Router" in repr(f) for f in found)
result = [holders()]
router.uninstall()
result += [holders(), torch.backends.cuda.cudnn_sdp_enabled()]
router.install(); router.install()
result.append(holders())
"""
    before, undone, cudnn, again = evaluate(comfy, code)
    assert before == again > 25 and undone == 0 and cudnn
    comfy.run(graphs.wan())
    assert total(comfy) == 8


def test_cudnn_leaves_the_priority_list_and_the_flag_at_each_prompt(comfy):
    code = """
from torch.nn.attention import SDPBackend as B
comfy.ops.SDPA_BACKEND_PRIORITY = [B.FLASH_ATTENTION, B.CUDNN_ATTENTION, B.MATH]
torch.backends.cuda.enable_cudnn_sdp(True)
"""
    evaluate(comfy, code)
    assert comfy.report()["cudnn"] == {
        "enabled": False,
        "priority_list": ["FLASH_ATTENTION", "MATH"],
    }
    assert "turned cuDNN attention back on" in summaries(comfy, "cudnn")


@pytest.mark.parametrize(
    "assignment",
    [
        "F.scaled_dot_product_attention = sageattn",
        "attention.optimized_attention = wan.optimized_attention = sageattn",
        "attention.optimized_attention = wan.optimized_attention = attention.attention_sage",
    ],
)
def test_a_raw_sage_assigned_in_the_middle_of_a_run_is_taken_back(restored, assignment):
    patch = script(
        f"{IMPORTS}from sageattention import sageattn\n{assignment}\nresult = value",
        value=link("model"),
    )
    use = script(
        "x = torch.ones(1, 1, 16, 512); F.scaled_dot_product_attention(x, x, x)",
        value=link("sampler"),
    )
    restored.run(
        graphs.wan(patch=patch, sampler=sampler("patch"), use=use, out=graphs.inspect("use"))
    )
    assert total(restored) == 9
    assert "sage" in summaries(restored, "hook-taken-back")


def test_a_wrapper_of_our_hook_is_left_alone(restored):
    code = """
ours, router.wrapped_calls = wan.optimized_attention, []
def counting(*args, **kwargs):
    router.wrapped_calls.append(args[0].shape[1])
    return ours(*args, **kwargs)
attention.optimized_attention = wan.optimized_attention = counting
"""
    evaluate(restored, code)
    restored.run(graphs.wan())
    assert total(restored) == 8
    said = summaries(restored, "hook-wrapped")
    assert "comfy_nodes has put its own code around optimized_attention" in said
    assert evaluate(restored, "result = router.wrapped_calls.count(32)") == 8


@pytest.mark.parametrize(
    ("runs", "expected"),
    [("attention.attention_pytorch", ("patch", "model")), ("ours", ("sdpa", "selector pick"))],
)
def test_a_models_override_decides_unless_it_hands_the_call_back(comfy, runs, expected):
    code = f"""
result = value.clone()
options = result.model_options["transformer_options"]
options["optimized_attention_override"] = lambda ours, *args, **kwargs: {runs}(*args, **kwargs)
"""
    patch = script(IMPORTS + code, value=link("model"))
    comfy.run(graphs.wan(patch=patch, pick=select(link("patch"), "sdpa"), sampler=sampler("pick")))
    assert {(call["backend"], call["decided_by"]) for call in comfy.report()["calls"]} == {expected}
    assert total(comfy) == 8


def test_it_works_beside_cores_model_attention_backend_node(comfy):
    if not comfy.get("/object_info/ModelAttentionBackend"):
        pytest.skip(f"ComfyUI {comfy.checkout.name} has no Model Attention Backend node")
    core = ("ModelAttentionBackend", {"model": link("model"), "attention": "pytorch attention"})
    comfy.run(graphs.wan(core=core, sampler=sampler("core")))
    assert {call["decided_by"] for call in comfy.report()["calls"]} == {"model"} and total(
        comfy
    ) == 8


def test_packs_that_patch_at_load_are_named_whichever_loads_first(newest, tmp_path):
    source = "import torch.nn.functional as F\nfrom sageattention import sageattn\n"
    source += "F.scaled_dot_product_attention = sageattn\nNODE_CLASS_MAPPINGS = {}\n"
    (tmp_path / "speedy").mkdir()
    (tmp_path / "speedy" / "__init__.py").write_text(source)
    with Server(newest, tmp_path / "base", packs=[tmp_path / "speedy"], warm=True) as comfy:
        call = "x = torch.ones(1, 1, 16, 512)\n"
        call += "result = F.scaled_dot_product_attention(x, x, x).sum().item()"
        assert evaluate(comfy, call) == 16 * 512
        assert summaries(comfy, "hook-taken-back").startswith(
            "speedy (sageattention.core.sageattn)"
        )
        loaded_first = "from sageattention import sageattn\nrouter.uninstall()\n"
        loaded_first += (
            "setattr(F, 'scaled_dot_' + 'product_attention', sageattn)\nrouter.install()\n"
        )
        assert evaluate(comfy, loaded_first + call) == 16 * 512
        assert "speedy" in summaries(comfy, "hook-taken-back")


def test_a_hook_that_does_not_fit_is_skipped_with_a_finding(comfy):
    code = """
router.uninstall()
router.wrap_attn = attention.wrap_attn
del attention.wrap_attn
router.install()
attention.wrap_attn = router.wrap_attn
"""
    evaluate(comfy, code)
    states = {hook["name"]: hook["state"] for hook in comfy.report()["hooks"]}
    finding = summaries(comfy, "hook-skipped")
    comfy.run(graphs.wan())
    evaluate(comfy, "router.uninstall(); router.install()")
    assert states.pop("optimized_attention") == "skipped" and set(states.values()) == {"active"}
    assert "does not fit this ComfyUI or torch, and is off: optimized_attention" in finding


def test_switched_off_it_patches_nothing_and_workflows_still_run(newest, tmp_path):
    with Server(newest, tmp_path, env={"ATTENTION_ROUTER": "off"}, warm=True) as comfy:
        comfy.run(graphs.wan(pick=select(link("model"), "sage", "error"), sampler=sampler("pick")))
        report = comfy.report()
    assert report["calls"] == [] and {hook["state"] for hook in report["hooks"]} == {
        "not installed"
    }


def test_a_second_copy_stands_aside(newest, tmp_path):
    with Server(
        newest,
        tmp_path / "base",
        packs=[pack.copy_to(tmp_path / "attention-router-main")],
        warm=True,
    ) as comfy:
        comfy.run(graphs.wan())
        assert sum(call["count"] for call in live_report(comfy)["calls"]) == 8
        assert "installed twice" in comfy.log()


def test_importing_its_modules_by_name_loads_no_second_runtime(comfy):
    code = """
import attention_router.runtime.routing.router
result = [name for name in sys.modules if name.endswith("runtime.routing.router")]
"""
    assert evaluate(comfy, code) == ["attention_router.runtime.routing.router"]


def test_a_setting_saved_during_a_prompt_applies_from_the_next(comfy):
    code = """
from support import calls
calls.router().settings_file.save({"backend": "sdpa"})
router.report()
result = value
"""
    change = script(IMPORTS + code, value=link("model"))
    requested = []
    for graph in (graphs.wan(change=change, sampler=sampler("change")), graphs.wan()):
        comfy.run(graph)
        requested.append({call["requested"] for call in comfy.report()["calls"]})
    comfy.request("/attention_router/settings", {"backend": "auto"})
    assert requested == [{"auto"}, {"sdpa"}]


def test_containers_reach_a_host_function_that_frees_its_inputs_early(comfy):
    code = """
import weakref
if hasattr(attention, "AttentionTensorContainer"):
    def frees_early(q, k, v, *args, **kwargs):
        alive = [weakref.ref(held.take()) for held in (q, k, v)]
        return torch.tensor([ref() is None for ref in alive])
    attention.attention_sub_quad.container_function = frees_early
    held = [attention.AttentionTensorContainer(torch.ones(1, 4, 8)) for _ in range(3)]
    result = wan.optimized_attention(*held, 2).tolist()
    attention.attention_sub_quad.container_function = None
"""
    if (freed := evaluate(comfy, code)) is None:
        pytest.skip(f"ComfyUI {comfy.checkout.name} has no tensor containers")
    assert freed == [True] * 3


NEWER_WRAP_ATTN = """
import functools, types
from support import calls
older = attention.wrap_attn
def wrap_attn(function):
    inner = older(function)
    @functools.wraps(inner)
    def wrapper(*args, preferred_attention=None, **kwargs):
        chosen = getattr(preferred_attention, "function", None)
        is_outside = "_inside_attn_wrapper" not in kwargs
        return (is_outside and chosen or inner)(*args, **kwargs)
    return wrapper
router.uninstall()
attention.wrap_attn = wrap_attn
router.install()
x = torch.ones(1, 4, 8)
try:
    def attend(function):
        calls.next_prompt()
        preference = types.SimpleNamespace(function=function)
        out = wan.optimized_attention(x, x, x, 1, preferred_attention=preference)
        (row,) = calls.rows()
        return [round(float(out.mean())), row["backend"], str(row["decided_by"]), row["count"]]
    doubles = lambda q, *_, **__: q * 2
    result = [attend(None), attend(doubles)]
    with router.use("sdpa", "error"):
        result.append(attend(doubles))
    calls.configure(precision="exact")
    result += [attend(doubles), attend(attention.attention_pytorch)]
finally:
    calls.configure(precision="balanced")
    router.uninstall()
    attention.wrap_attn = older
    router.install()
"""


def test_a_preference_decides_unless_a_selector_or_precision_exact_does(comfy):
    """ComfyUI after 0.33 passes one with every call, and most name no function."""
    assert evaluate(comfy, NEWER_WRAP_ATTN) == [
        [1, "comfy", "setting", 1],
        [2, "patch", "model", 1],
        [1, "sdpa", "use()", 1],
        [1, "comfy", "setting", 1],
        [1, "patch", "model", 1],
    ]


def test_the_malloc_graph_of_newer_comfyui_is_paused_once_however_pauses_nest(comfy):
    code = """
import contextlib, threading, types
from unittest import mock
host, result = router.runtime.api.current().router.host, []
@contextlib.contextmanager
def pause():
    result.append("pause")
    yield
    result.append("resume")
graphs = {threading.get_ident(): types.SimpleNamespace(_comfy_active=True)}
newer = types.SimpleNamespace(MALLOC_GRAPHS=graphs, pause_malloc_graph=pause)
result.append(host.is_recording())
with mock.patch.dict(sys.modules, {"comfy.model_prefetch": newer}):
    with host.unrecorded():
        with host.unrecorded():
            pass
        result.append(host.is_recording())
    result.append(host.is_recording())
"""
    assert evaluate(comfy, code) == [False, "pause", False, "resume", True]


TRAINED_SPARSE = """
import functools, types
from support import calls, described
older, result = attention.wrap_attn, {}
def wrap_attn(function):
    inner = older(function)
    @functools.wraps(inner)
    def wrapper(*args, preferred_attention=None, **kwargs):
        is_decided = "_inside_attn_wrapper" in kwargs or "transformer_options" in kwargs
        if preferred_attention is not None and not is_decided:
            return preferred_attention.function(*args, **kwargs)
        return inner(*args, **kwargs)
    return wrapper
def sol(q, *args, tau, **kwargs):
    return q * tau
class Preference:
    def __init__(self, function, method=None):
        self.function, self.method = functools.partial(function, tau=2), method
def model(x, preference):
    sparse = wan.optimized_attention(x, x, x, 1, preferred_attention=preference)
    return sparse + 0 * wan.optimized_attention(x, x, x, 1)  # a layer with no preference
def patched(x, preference):
    options = {"optimized_attention_override": lambda given, *args, **more: given(*args, **more)}
    more = {"preferred_attention": preference, "transformer_options": options}
    return wan.optimized_attention(x, x, x, 1, **more)
def attend(function, backend, preference):
    calls.next_prompt()
    with router.use(backend):
        out = function(torch.ones(1, 4, 8), preference)
    found = calls.live_report()["findings"]
    warnings = [each["id"].partition(":")[0] for each in found if each["severity"] == "warning"]
    return [round(float(out.mean())), *warnings]
router.uninstall()
attention.wrap_attn, attention.attention_comfy_kitchen_sol = wrap_attn, sol
try:
    described.start([])
    named = Preference(lambda *args, **kwargs: sol(*args, **kwargs), "comfy_kitchen_sol")
    compiled = torch.compile(model, backend="eager")
    result["patched"] = attend(patched, "auto", named)
    for precision in ("balanced", "exact"):
        calls.configure(precision=precision)
        for backend in ("auto", "fastest", "sdpa"):
            result[f"{precision} {backend}"] = attend(model, backend, named)
        result[f"{precision} unnamed"] = attend(model, "auto", Preference(sol))
        result[f"{precision} compiled"] = attend(compiled, "auto", named)
finally:
    calls.configure(precision="balanced")
    router.uninstall()
    attention.wrap_attn = older
    del attention.attention_comfy_kitchen_sol
    described.api.start_over(described.Router()).hooks.install()
"""


def test_a_checkpoints_sparsity_is_kept_by_auto_and_dropped_only_with_a_warning(described):
    kept, dropped = [2], [1, "sparsity-dropped"]
    ways = ("auto", "fastest", "sdpa", "unnamed", "compiled")
    assert evaluate(described, TRAINED_SPARSE) == {
        **{f"balanced {way}": kept for way in ways},
        **{f"exact {way}": dropped for way in ways},
        "balanced sdpa": dropped,
        "patched": dropped,
    }


WRAP_EVERY_HOOK = """
import execution
from comfy_execution.utils import CurrentNodeContext
router.seen, router.wrappers = set(), []
def wrap(owner, name):
    inner = getattr(owner, name)
    def wrapper(*args, **kwargs):
        router.seen.add(name)
        return inner(*args, **kwargs)
    setattr(owner, name, wrapper)
    router.wrappers.append((owner, name, wrapper))
wrap(CurrentNodeContext, "__enter__")
wrap(CurrentNodeContext, "__exit__")
wrap(execution, "get_output_data")
wrap(execution.PromptExecutor, "add_message")
wrap(comfy.samplers, "calc_cond_batch")
wrap(comfy.ops, "scaled_dot_product_attention")
wrap(wan, "optimized_attention")
wrap(attention, "optimized_attention_for_device")
router.uninstall()
result = [name for owner, name, wrapper in router.wrappers if getattr(owner, name) is not wrapper]
"""
WHILE_UNINSTALLED = """
from support import calls
x = torch.ones(1, 1, 4, 8)
comfy.ops.scaled_dot_product_attention(x, x, x)
chosen = attention.optimized_attention_for_device(x.device, small_input=True)
result = [len(router.seen), chosen is getattr(attention, chosen.__name__, None)]
result += [calls.rows(), calls.router().scope.node_id, calls.router().scope.has_steps]
router.install()
"""


def test_wrappers_of_every_hook_outlast_uninstall_and_a_new_install_counts_once(newest, tmp_path):
    with Server(newest, tmp_path, warm=True) as comfy:
        assert evaluate(comfy, WRAP_EVERY_HOOK) == []
        comfy.run(graphs.wan())
        assert evaluate(comfy, WHILE_UNINSTALLED) == [8, True, [], None, False]
        comfy.run(graphs.wan())
        report = live_report(comfy)
    assert sum(call["count"] for call in report["calls"]) == 8
    assert {call["node_id"] for call in report["calls"]} == {"sampler"}
    assert "node-tracking" not in {finding["id"] for finding in report["findings"]}
