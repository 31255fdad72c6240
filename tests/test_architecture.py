"""The direction of imports, as docs/architecture.md draws it."""

import ast
import graphlib
import re
import subprocess
import sys

import pytest
from attention_router.runtime.comfy import host
from support import pack, skips

# Each may import what follows it, and nothing before it.
ORDER = (
    "nodes",
    "runtime.cli",
    "runtime.api",
    "runtime.trials",
    "runtime.reporting",
    "runtime.tools",
    "runtime.lifecycle",
    "runtime.comfy",
    "runtime.patches",
    "runtime.routing",
    "runtime.guards",
    "runtime.calls",
    "runtime.doctor",
    "runtime.system",
    "runtime.comfy.host",
    "kernels.registry",
    "kernels.backends",
    "kernels.triton_kernels",
    "kernels.flash_shim",
    "kernels",
    "messages",
)
WITHOUT_TORCH = ("messages", "runtime.system", "runtime.doctor", "runtime.cli")
# Names that the pack also has for things of its own, or that are torch's too.
ALSO_OURS = {"scaled_dot_product_attention"}
MUTATORS = ("add", "append", "clear", "extend", "insert", "pop", "remove", "setdefault", "update")
COMFYUI = {*host.PACKAGES, *(name.module.partition(".")[0] for name in host.NAMES)}


def rank(module):
    parts = (part for part in ORDER if f"{module}.".startswith(f"{part}."))
    return ORDER.index(max(parts, key=len))


def modules():
    for folder in ("kernels", "messages", "nodes", "runtime"):
        for path in (pack.ROOT / folder).rglob("*.py"):
            if path != pack.ROOT / "runtime" / "__init__.py":
                yield (
                    path.relative_to(pack.ROOT).with_suffix("").parts,
                    ast.parse(path.read_bytes()),
                )


def imports(parts, tree):
    """Each name in full, and whether it is the pack's own."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, False) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = [*(parts[: -node.level] if node.level else ()), *filter(None, [node.module])]
            yield from ((".".join([*base, alias.name]), bool(node.level)) for alias in node.names)


def test_imports_point_down_and_one_file_imports_comfyui():
    found = [(".".join(parts), *each) for parts, tree in modules() for each in imports(parts, tree)]
    upward = [(a, b) for a, b, own in found if own and rank(b) < rank(a)]
    hosted = {a for a, b, own in found if not own and b.split(".")[0] in COMFYUI}
    assert len(found) > 500 and upward == [] and hosted == {"nodes.base"}


def test_no_modules_import_each_other_even_for_type_checking():
    trees = {".".join(parts).removesuffix(".__init__"): (parts, tree) for parts, tree in modules()}

    def module_of(name):
        return name if name in trees or "." not in name else module_of(name.rpartition(".")[0])

    graph = {
        name: {module_of(other) for other, own in imports(*each) if own} - {name}
        for name, each in trees.items()
    }
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("runtime.guards.guard") < order.index("runtime.routing.planner")


def private_to_comfyui(tree):
    """Its modules, however they are reached, and each name in the table that is no plain word."""
    names = {*host.WORDS, *(part for name in host.NAMES for part in name.path.split("."))}
    names = {each for each in names if re.search("[a-z]_[a-z]|[a-z][A-Z]", each)} - ALSO_OURS
    for node in ast.walk(tree):
        text = node.value if isinstance(node, ast.Constant) else getattr(node, "attr", None)
        if isinstance(text, str) and (
            text in names
            or (re.fullmatch(r"comfy(_execution)?\.[\w.]+", text) and not text.endswith(".json"))
        ):
            yield text
        if isinstance(node, ast.Call | ast.Subscript | ast.Compare):
            if re.match(r".*(sys\.modules|import_module|__import__)", ast.unparse(node)):
                parts = (x.value for x in ast.iter_child_nodes(node) if isinstance(x, ast.Constant))
                yield from (x for x in parts if str(x).partition(".")[0] in COMFYUI)


def private_to_torch(tree):
    """Each name with an underscore that is reached from an import of torch's."""
    own = [
        (x, getattr(x, "module", "") or "")
        for x in ast.walk(tree)
        if isinstance(x, ast.Import | ast.ImportFrom)
    ]
    paths = {
        (y.asname or y.name).partition(".")[0]: f"{base}.{y.name}".lstrip(".")
        for x, base in own
        for y in x.names
        if not getattr(x, "level", 0)
    }
    roots = {name for name, path in paths.items() if path.partition(".")[0] == "torch"}
    reached = [paths[name] for name in roots]
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr"):
            reached.append(".".join(ast.unparse(x).strip("'") for x in node.args[:2]))
        elif isinstance(node, ast.Attribute):
            reached.append(ast.unparse(node))
    starts = (*(f"{root}." for root in roots), "torch.")
    return [x for x in reached if x.startswith(starts) and re.match(r"[\w.]*\._[A-Za-z]", x)]


@pytest.mark.parametrize(
    ("find", "table", "examples"),
    [
        (
            private_to_comfyui,
            "runtime.comfy.host",
            ['sys.modules["server"]', 'sys.modules.get("nodes")', "x.dynprompt.get_node(1)"],
        ),
        (
            private_to_torch,
            "kernels.torch_compat",
            [
                "import torch\ntorch._C.x",
                "from torch._ops import x",
                "import torch as t\ngetattr(t, '_C')",
            ],
        ),
    ],
)
def test_private_names_are_reached_only_through_their_table(find, table, examples):
    found = {".".join(parts): list(find(tree)) for parts, tree in modules()}
    assert found.pop(table) and all(list(find(ast.parse(each))) for each in examples)
    assert {name: reached for name, reached in found.items() if reached} == {}


def is_cache(value):
    return isinstance(value, ast.Call) and getattr(value.func, "id", "") == "Bounded"


def changed_globals(tree):
    """The module's own caches, and the variables that its functions rebind, or change in place."""
    statements = [each for each in tree.body if isinstance(each, ast.Assign | ast.AnnAssign)]
    targets = [getattr(each, "target", None) or each.targets[0] for each in statements]
    own = {each.id for each in targets if isinstance(each, ast.Name)}
    yield from (t.id for t, s in zip(targets, statements, strict=True) if is_cache(s.value))
    functions = (each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef))
    for node in (node for function in functions for node in ast.walk(function)):
        if isinstance(node, ast.Global):
            yield from node.names
        elif isinstance(node, ast.Attribute | ast.Subscript):
            changes = not isinstance(node.ctx, ast.Load) or getattr(node, "attr", "") in MUTATORS
            if changes and getattr(node.value, "id", None) in own:
                yield node.value.id


def test_only_what_a_process_has_one_of_is_kept_in_a_module():
    """All else is the Router's, but for context variables and functools' caches."""
    found = {(".".join(p), name) for p, tree in modules() for name in changed_globals(tree)}
    assert found == {
        ("runtime.api", "_runtime"),
        # torch's table of operators, and TorchScript's of builtins.
        ("runtime.routing.compiled", "_router"),
        ("runtime.routing.compiled", "_library_functions"),
        ("runtime.patches.sdpa", "_NEVER_FREED"),
        # Other libraries' functions, the locks that a fork renews, and a child's own channel.
        ("runtime.patches.patch", "HANDLERS"),
        ("runtime.system.sync", "_every_lock"),
        ("runtime.system.process", "_serving"),
        # The two tables of other people's names.
        ("runtime.comfy.host", "NAMES"),
        ("runtime.comfy.host", "WORDS"),
        *(("kernels.torch_compat", name) for name in ("NAMES", "raw_stream", "current_device")),
        # Compiled kernels.
        ("kernels.triton_kernels.__init__", "_bound"),
        ("kernels.triton_kernels.int8.__init__", "_bound"),
        ("kernels.triton_kernels.sparse.__init__", "_bound"),
    }


def test_the_doctor_and_the_files_load_without_torch():
    names = [".".join(p) for p, _ in modules() if ".".join(p).startswith(WITHOUT_TORCH)]
    names.remove("runtime.doctor.sample_kernel")  # a kernel for the child process to compile
    code = "import sys; from support import pack; sys.modules['torch'] = None\n"
    code += "for name in sys.argv[1:]: pack.module(name)"
    subprocess.run([sys.executable, "-c", code, *names], cwd=pack.ROOT / "tests", check=True)


def test_a_run_ends_by_saying_what_was_skipped_and_how_to_get_it():
    line = skips.summary([f"Skipped: {skips.NO_GPU}"] * 2 + ["Skipped: triton is too old"])
    assert line.startswith("Skipped 3 tests: 2 need an NVIDIA GPU (run tests/gpu on a machine")
    assert "; 1 do not apply" in line and "\n" not in line


def test_a_skip_for_something_that_can_be_had_is_not_said_to_be_inapplicable():
    reasons = [f"flash: it needs {skips.NO_BACKEND}", "it needs two GPUs", "could not import 'av'"]
    needs = skips.NO_BACKEND, "two GPUs", skips.NO_PACKAGE
    assert skips.summary(reasons) == f"Skipped 3 tests: 1 need {'; 1 need '.join(needs)}."
