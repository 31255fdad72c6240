"""Whatever ComfyUI changes, it starts, the picture is stock's, and a lost feature is reported.

The changes are made to a copy's source. Several share a start, where none can hide another.
"""

import re
import shutil
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import pytest
from attention_router.messages.message import say
from attention_router.runtime.comfy import host
from attention_router.runtime.system.findings import Finding
from support import graphs, trials
from support.graphs import link, sampler, select
from support.refactoring import Copy

pytestmark = pytest.mark.slow
ATTENTION = "modules/attention.py"
# A lost hook takes those that build on it along, so no two of a chain are in one group.
GROUPS = {
    "attention": (host.ATTENTION, host.RESULTS),
    "ops": (host.OPS, host.STEPS, host.EVENTS),
    "nodes": (host.NODES,),
}
WITH_HOOKS = [feature for features in GROUPS.values() for feature in features]
GROUPS["others"] = tuple({name.feature for name in host.NAMES} - {*WITH_HOOKS})
# How to rename the names that are also ordinary words, or part of a protocol: (pattern, new, file).
RENAMES = {
    "args": [
        (r"(?m)^( *)args = parser", r"\1parsed = parser", "cli_args.py"),
        (r"\bargs\.(?=\w)(?<!parser.args\.)", "parsed.", "cli_args.py"),
        (r"cli_args import args(?! as)", "cli_args import parsed as args", ""),
    ],
    "__version__": [
        (r"__version__", "release", "comfyui_version.py"),
        (r"comfyui_version\.__version__", "comfyui_version.release", ""),
        (
            r"comfyui_version import __version__",
            "comfyui_version import release as __version__",
            "",
        ),
    ],
    "scaled_dot_product_attention": [
        (r"(def |\bops\.)scaled_dot_product_attention", r"\1sdpa", "")
    ],
    "__enter__": [(r"CurrentNodeContext", "RunningNode", "")],
    "__exit__": [],
    "peek": [(r"(def |\.)peek\(", r"\1look(", "")],
    "take": [(r"(def |container\.|\b[qkv]\.)take\(", r"\1release(", ATTENTION)],
    "tensor": [(r'(self\.|\(")tensor\b', r"\1held", ATTENTION)],
    "NODE_CLASS_MAPPINGS": [
        (r"(?<![\w.\"'])NODE_CLASS_MAPPINGS", "CLASSES", "ComfyUI/nodes.py"),
        (r"\bnodes\.NODE_CLASS_MAPPINGS", "nodes.CLASSES", ""),
    ],
    "NODE_DISPLAY_NAME_MAPPINGS": [
        (r"(?<![\w.\"'])NODE_DISPLAY_NAME_MAPPINGS", "TITLES", "ComfyUI/nodes.py"),
        (r"\bnodes\.NODE_DISPLAY_NAME_MAPPINGS", "nodes.TITLES", ""),
    ],
    "instance": [(r"PromptServer\.instance", "PromptServer.current", "")],
    "routes": [(r"self\.routes\b", "self.table", "ComfyUI/server.py")],
    "loop": [(r"self\.loop\b", "self.event_loop", "ComfyUI/server.py")],
    "queue": [(r"self\.queue\b", "self.waiting", "ComfyUI/execution.py")],
    "history": [(r"self\.history\b", "self.past", "ComfyUI/execution.py")],
    "input_directory": [(r"(?<![\w.])input_directory\b", "inputs_at", "folder_paths.py")],
    "output_directory": [(r"(?<![\w.])output_directory\b", "outputs_at", "folder_paths.py")],
    "model_sampling": [
        (r"(?<!comfy)(?<!from )\.model_sampling\b", ".noise_table", ""),
        ('"model_sampling"', '"noise_table"', ""),
    ],
}
FLAGS = (*host.GREEDY_FLAGS, *(each.attribute for each in host.BACKEND_OF_FLAG))
CALLERS = {"scaled_dot_product_attention": r"\bops\.", "take": r"^(container|[qkv])\."}
# These are called through other names. REFACTORINGS changes them, with all their kind.
THROUGH_ALIASES = re.compile(r"__\w+__|attention_\w+|wrap_attn|update_absolute")


def workflow(selector=True):
    core = "ModelAttentionBackend", {"model": link("model"), "attention": "pytorch attention"}
    nodes = {
        "sampler": sampler("pick" if selector else "model", seed=1),
        "core": core,
        "second": sampler("core", seed=2, steps=1, latent="sampler"),
        "every": ("TestEveryWayIn", {"latent": link("second")}),
        "out": graphs.inspect("every"),
    }
    if selector:
        nodes["pick"] = select(link("model"), "auto", start_percent=0.5)
    return graphs.wan(32, 32, 1, **nodes)


def run(copy, router=True):
    """Gives the picture's digest, and the report."""
    with copy.server(router) as comfy:
        (seen,) = comfy.run(workflow(router))["out"]["seen"]
        code = "from support import calls\n"
        code += "from attention_router.messages.message import in_words\n"
        code += "result = in_words(calls.live_report())"
        return seen["digest"], router and comfy.evaluate(code)


def observed(report):
    """What each feature contributes to the report."""

    def calls(node, *keys):
        rows = [row for row in report["calls"] if row["node_id"] == node]
        return sorted((row["count"], *(str(row[key]) for key in keys)) for row in rows)

    return {
        "calls": sum(row["count"] for row in report["calls"]),
        "selector": calls("sampler", "decided_by", "reasons"),
        "override": calls("second", "decided_by", "backend"),
        "run": (report["run"]["status"], report["run"]["nodes"]),
    }


class Unchanged(NamedTuple):
    copy: Copy
    picture: str  # without the router
    observed: dict


@pytest.fixture(scope="module")
def unchanged(newest, tmp_path_factory):
    first = Copy(newest, tmp_path_factory.mktemp("unchanged"))
    digest, report = run(first)
    stock, _ = run(Copy(first, tmp_path_factory.mktemp("stock")), router=False)
    assert digest == stock and warnings(report) == {}
    assert all(observed(report).values())
    return Unchanged(first, stock, observed(report))


@pytest.fixture
def copy(unchanged, tmp_path):
    return Copy(unchanged.copy, tmp_path)


def warnings(report):
    found = (each for each in report["findings"] if each["severity"] != "info")
    return {each["id"]: each["detail"] for each in found}


def skipped(*features):
    return tuple(Finding("hook-skipped", "warning", "", subject=each).id for each in features)


# The findings that may account for a difference in each part of the report.
_OF_CALLS = (*skipped(host.ATTENTION, host.OPS, host.SOME_CALLS), "unreadable:")
EXCUSES = {
    "calls": _OF_CALLS,
    "selector": (*_OF_CALLS, *skipped(host.NODES, host.STEPS), "selector-range:"),
    "override": (*_OF_CALLS, *skipped(host.NODES, host.OVERRIDES)),
    "run": skipped(host.NODES, host.EVENTS, host.RESULTS),
}


def check(copy, unchanged):
    """Gives the warnings, having held that nothing was lost without one."""
    digest, report = run(copy)
    assert digest == unchanged.picture
    found = warnings(report)
    for part, value in observed(report).items():
        if not any(name.startswith(EXCUSES[part]) for name in found):
            assert value == unchanged.observed[part], found
    return found


def names_in(group):
    return [x for x in host.NAMES if x.feature in GROUPS[group] and x.since < host.NEWEST_READ]


def rename(copy, word, must=True):
    dashed = re.escape(word).replace("_", "[-_]") if word in FLAGS else re.escape(word)
    if word not in RENAMES:
        copy.edit(rf"\b({dashed})\b", r"\g<1>2", "", must, holding=word if dashed == word else "")
    for pattern, new, file in RENAMES.get(word, ()):
        copy.edit(pattern, new, file, must)


@pytest.mark.parametrize("group", GROUPS)
def test_each_name_is_renamed(copy, unchanged, group):
    for name in names_in(group):
        rename(copy, name.attribute)
    found = check(copy, unchanged)
    assert [x for x in names_in(group) if str(x) not in found[skipped(x.feature)[0]]] == []


@pytest.mark.parametrize("how", ["leading", "keyword", "async"])
@pytest.mark.parametrize("group", GROUPS)
def test_each_function_gets_another_signature(copy, unchanged, group, how):
    changed = [
        name
        for name in names_in(group)
        if not THROUGH_ALIASES.fullmatch(name.attribute)
        and copy.change_signature(name.module, name.attribute, CALLERS.get(name.attribute, ""), how)
    ]
    found = check(copy, unchanged)
    called = [name for name in changed if name.passes is not None]
    assert changed and [x for x in called if str(x) not in found[skipped(x.feature)[0]]] == []


def rounds_of_words():
    """Each has one word of each feature whose loss the workflow shows. The first has all others."""
    shown = [
        [host.INSIDE_WRAPPER, host.CONTAINER_FUNCTION, host.OPTIONS, host.OVERRIDE],
        [host.CACHED_EVENT, host.FINISHED],
        [None, None, None, None, host.SIGMAS, "dynprompt", "list_index"],
    ]
    rounds = [list(filter(None, each)) for each in zip_longest(*shown)]
    rounds[0] += [word for word in host.WORDS if not any(word in each for each in shown)]
    return rounds


@pytest.mark.parametrize("words", rounds_of_words(), ids=lambda words: words[0])
def test_each_word_is_renamed(copy, unchanged, words):
    for word in words:
        if word != host.OWN_FRONTEND:  # the test's own command line has it
            rename(copy, word, must=False)  # some came after this release
    assert check(copy, unchanged)


def moved(copy, old, new):
    copy.move(old, new)
    copy.edit(rf"(?<![\w.]){re.escape(old)}\b(?![_(\"])", new)


def attention_moves_and_the_loader_is_renamed(copy):
    moved(copy, "comfy.ldm.modules.attention", "comfy.ldm.modules.attend")
    copy.edit(r"(from (\.\.|[.\w]*modules\.))attention import", r"\1attend import")
    copy.edit(r"from \.attention import", "from .attend import", "modules/temporal_ae.py")
    copy.edit(r"modules import attention as", "modules import attend as")
    copy.edit(r"modules import attention\b", "modules import attend as attention")
    copy.edit(r"\bload_custom_node\b", "load_pack")
    copy.edit(r"self\.server\b", "self.frontend", "ComfyUI/execution.py")


def execution_moves_and_so_does_the_node_api(copy):
    copy.move("execution", "comfy_execution.executor")
    copy.edit(r"(?m)^import execution$", "import comfy_execution.executor as execution")
    for file in [each for each in copy.sources if "comfy_api/latest" in each.as_posix()]:
        target = Path(file.as_posix().replace("comfy_api/latest", "comfy_api/current"))
        target.parent.mkdir(parents=True, exist_ok=True)
        copy.sources[target] = copy.sources.pop(file)
    shutil.rmtree(copy.root / "comfy_api/latest")
    copy.edit(r"comfy_api\.latest", "comfy_api.current")


def attention_swaps_two_parameters_and_tuples_grow(copy):
    copy.edit(r"heads, mask=None, attn_precision=None", "heads, attn_precision=None, mask=None")
    copy.edit(r"x, 2, mask\)", "x, 2, None, mask)", "comfy_nodes/__init__.py")
    copy.edit(r"(return .*, has_pending_task|return output, ui, has_subgraph, False)", r"\1, 0")
    copy.edit(r"has_pending_tasks = await", "has_pending_tasks, _ = await")
    copy.edit(r"(outputs_to_execute, sensitive)\)\)", r"\1, 0))", "ComfyUI/server.py")


def attention_gets_a_positional_argument_and_fields_are_renamed(copy):
    copy.edit(
        r"skip_output_reshape=False, \*\*kwargs",
        "skip_output_reshape=False, layer=0, **kwargs",
        ATTENTION,
    )
    copy.edit(r"\(\*held, 2\)", "(*held, 2, None, None, False, False, 7)")
    copy.edit(r'\{ "nodes": cached_nodes', '{ "node_ids": cached_nodes')
    copy.edit(r"\btimestep\b", "sigma_now", "comfy/samplers.py")
    copy.edit(r"sigma_now=", "timestep=", "comfy/samplers.py", must=False)


def models_pass_a_new_keyword_and_a_result_becomes_a_record(copy):
    copy.edit(r"heads=self\.num_heads,", "heads=self.num_heads, layer_name='self',", "wan/model.py")
    copy.edit(r"return (output, ui, has_subgraph, False)", r"return dict(result=(\1))")
    copy.edit(r"(has_pending_tasks = )(await get_output_data\(.*\))", r"\1(\2)['result']")
    copy.edit(r'\["sample_sigmas"\] = sigmas', '["sample_sigmas"] = sigmas.tolist()')


def the_heads_are_renamed_and_the_context_becomes_a_generator(copy):
    copy.edit(r"(?<![\w.])heads\b", "head_count", ATTENTION)
    copy.edit(r"heads=self\.num_heads", "head_count=self.num_heads", "wan/model.py")
    as_generator = """
import contextlib
@contextlib.contextmanager
def CurrentNodeContext(*context):
    token = current_executing_context.set(ExecutionContext(*context))
    try:
        yield
    finally:
        current_executing_context.reset(token)
"""
    copy.edit(r"\Z", as_generator, "comfy_execution/utils.py")


def functions_stay_but_are_no_longer_called(copy):
    copy.edit(
        r"async def get_output_data\(",
        "async def get_output_data(): ...\nasync def run_node(",
    )
    copy.edit(r"await get_output_data\(", "await run_node(")
    copy.edit(r"(?<!def )\bcalc_cond_batch\(", "_calc_cond_batch_outer(", "comfy/samplers.py")
    copy.edit(r"def peek\(self\)", "@property\n    def peek(self)", ATTENTION)
    copy.edit(r"\.peek\(\)", ".peek")


def the_context_renames_a_field_and_ops_moves(copy):
    copy.edit(r"\bnode_id(: str\n|= node_id)", r"node\1", "comfy_execution/utils.py")
    copy.edit(r"context\.node_id", "context.node")
    moved(copy, "comfy.ops", "comfy.operations")
    copy.edit(r"from (comfy|\.+) import ops\b", r"from \1 import operations as ops", must=False)


def the_node_api_renames_a_class_and_overrides_become_a_chain(copy):
    copy.edit(r"\bNodeOutput\b", "NodeResult")
    copy.edit(r'(\["optimized_attention_override"\] = )(\w+)', r"\1[\2]", "model_patcher.py")
    copy.edit(r'(= transformer_options\["optimized_attention_override"\])', r"\1[-1]", ATTENTION)


REFACTORINGS = {
    the_node_api_renames_a_class_and_overrides_become_a_chain: skipped(
        say("feature.nodes"), host.ATTENTION
    ),
    attention_moves_and_the_loader_is_renamed: skipped(host.ATTENTION),
    execution_moves_and_so_does_the_node_api: skipped(host.RESULTS, host.EVENTS),
    attention_swaps_two_parameters_and_tuples_grow: skipped(host.ATTENTION),
    attention_gets_a_positional_argument_and_fields_are_renamed: (
        "unreadable:every",
        *skipped(host.EVENTS, host.STEPS),
    ),
    models_pass_a_new_keyword_and_a_result_becomes_a_record: (
        "unreadable:sampler",
        *skipped(host.RESULTS),
    ),
    the_heads_are_renamed_and_the_context_becomes_a_generator: skipped(host.ATTENTION, host.NODES),
    functions_stay_but_are_no_longer_called: skipped(host.ATTENTION, host.RESULTS),
    the_context_renames_a_field_and_ops_moves: skipped(host.NODES, host.OPS),
}


@pytest.mark.parametrize("refactor", REFACTORINGS, ids=lambda each: each.__name__)
def test_a_refactoring_that_is_in_no_table(copy, unchanged, refactor):
    refactor(copy)
    assert set(REFACTORINGS[refactor]) <= check(copy, unchanged).keys()


def test_a_search_finds_its_prompts_wherever_the_queue_keeps_them(copy):
    copy.edit(r"\(number, prompt_id, prompt,", "(number, prompt, prompt_id,", "ComfyUI/server.py")
    copy.edit(r"execute\(item\[2\]", "execute(item[True]", "ComfyUI/main.py")
    for file in ("main.py", "execution.py", "server.py"):
        copy.edit(r"\b(item|prompt|a)\[1\]", r"\1[2]", f"ComfyUI/{file}")
    tag = {"tag": ""}
    graph = {
        "model": ("TinyLoader", tag),
        "image": ("TinyImage", tag),
        "sampler": ("TinySampler", {"model": link("model"), "images": link("image"), **tag}),
        "out": ("PreviewImage", {"images": link("sampler")}),
    }
    with copy.server() as comfy:
        comfy.run(graph)
        assert trials.ask(comfy, "plan", graph)[1]["has_result"]
        assert trials.search(comfy, graph, trials=[])["rows"]["exact"]["state"] == "done"
