"""The server's sentences in Chinese: the catalogue against the source, and on rendered text."""

import itertools
import json
import re
import subprocess
import sys
import time
from dataclasses import asdict

import pytest
import torch
from attention_router.runtime import api
from attention_router.runtime.calls.scope import Scope
from attention_router.runtime.doctor import building, install_plan, ptxas
from attention_router.runtime.hooks.comfy import node_failures
from attention_router.runtime.reporting import chinese, chinese_catalogue, page
from attention_router.runtime.reporting.chinese import phrasebook, translate
from attention_router.runtime.system import process
from attention_router.runtime.tools import bench
from support import calls, described, faulty, machines, pack, sentences
from support.simulated import LAYOUTS, Install
from test_advice import GPUS, STATES, TORCHES

PROSE = re.compile(r"[A-Za-z']{2,} [a-z']{2,} [a-z']{2,}|\b(the|is|was|not|and|its?|of) ")
RAW_ERROR = "no kernel image is available"
KEPT = re.compile(rf"“[^”]*”|{RAW_ERROR}|DLL load failed|No module named|CUDA out of memory")
SHOWN = {"summary", "fix", "detail", "lead", "small_print", "asked", "why", "reasons", "reason"}
SHOWN |= {"about", "name", "call", "note", "result", "lacking", "source", "build_obstacles"}
TITLES = [
    "KSampler",
    "{0} {1:ours} {} {{x}} %s",
    r"C:\new\1 \g<0> (a+)+$ [",
    "All clear.",
    "Nothing is needed. Update ComfyUI. the program",
    "it is missing; out of memory; sage: it raised x",
    "Cats or dogs, and birds #4. A selector stopped",
    "两行\n的 标题。 ",
    "All clear. " * 182,
    "In a, b. " * 222,
    "x; , as : . ( #1" * 125,
    " " * 2000,
]


def shown(value, key=""):
    if isinstance(value, dict):
        return [text for name, inner in value.items() for text in shown(inner, name)]
    if isinstance(value, list | tuple):
        return [text for inner in value for text in shown(inner, key)]
    return [value] if isinstance(value, str) and key in SHOWN else []


def still_english(payload):
    book = phrasebook(payload)
    said = {book.get(text, text) for text in shown(payload)}
    assert book and said
    return [text for text in said if PROSE.search(KEPT.sub("", text))]


def test_every_sentence_in_the_source_has_its_chinese():
    assert len(sentences.in_source()) > 600
    assert sentences.missing() == {}, "add these to locales/zh/messages-*.json"


def test_no_entry_is_dead_or_there_twice_and_no_exemption_is_dead():
    english = [text for text, _ in sentences.catalogue()]
    assert sentences.dead() == [] and len(english) == len(set(english))
    places = [place for place, _ in sentences.statements()]
    for exemption in sentences.exemptions():
        assert any(sentences.covers(exemption, place) for place in places), exemption


def test_the_page_knows_each_wait_that_the_server_shows_on_a_node():
    source = (pack.ROOT / "web" / "waits.js").read_text(encoding="utf-8")
    patterns = re.findall(r"/(\^.*\$)/", source)
    showing = ("runtime/guards/", "runtime/routing/")
    waits = [
        template.format(*"1234")
        for template, place in sentences.in_source().items()
        if place.startswith(showing) and "once for this" in template
    ]
    matched = [pattern for wait in waits for pattern in patterns if re.match(pattern, wait)]
    assert sorted(matched) == sorted(patterns) and len(waits) == len(patterns) > 0


def test_every_entry_is_reached_with_all_its_values_and_has_chinese_punctuation():
    samples = {
        "word": ("w{}", "w{}"),
        "text": ("some text {}", "some text {}"),
        "path": ("/a b/{}", "/a b/{}"),
        "ours": ("exited with status 7{}", "状态码为 7{}"),
        "name": ("My node #{}", "My node #{}"),
        "backend": ("kitchen", "kitchen"),
    }
    for english, translated in sentences.catalogue():
        template = chinese_catalogue.template(english, translated)
        assert template, f"the values differ: {english}"
        assert not re.search(r"[一-鿿][,.;:?!]|[{}]", chinese_catalogue.HOLE.sub("x", translated))
        values = [[text.format(n) for text in samples[k]] for n, k in enumerate(template.kinds)]
        rendered = english.format(*(given for given, _ in values))
        said = translate(rendered)
        assert said != rendered and all(wanted in said for _, wanted in values), english
        own_words = chinese_catalogue.HOLE.split(translated)[::3]
        assert all(words.strip() in said for words in own_words), english


@pytest.mark.parametrize(
    ("english", "expected"),
    [
        ("2 problems to fix. 1 warning to look at.", "有 2 个问题需要解决。有 1 条警告需要留意。"),
        (
            "Attention took about 3.1 s of this 12 s run.",
            "本次运行共 12 秒，其中注意力约占 3.1 秒。",
        ),
        (
            "sage: head_dim 40 is not one of 64, 128; kitchen: it ran out of memory",
            "sage：head_dim 为 40，不是 64, 128 之一；kitchen：显存不足",
        ),
        (
            "sage: it failed its self-test: its process did not finish within 60 seconds",
            "sage：没有通过自检：它的进程未能在 60 秒内完成",
        ),
        ("it raised ValueError: it is missing", "它报错了：ValueError: it is missing"),
        (
            "Attention may be the cause: nothing checked sage, with the guards off or "
            "ComfyUI's own attention.",
            "可能是注意力引起的：关闭了保护检查的 sage 或 ComfyUI 自带的注意力没有经过任何检查。",
        ),
        ("All clear. Something new.", "一切正常。 Something new."),
        ("raw output\nPython was stopped", "raw output\nPython 已被停止"),
    ],
)
def test_sentences_and_reasons_are_translated_within_each_other(english, expected):
    assert translate(english) == expected


@pytest.mark.parametrize(
    "text",
    [
        "",
        "sage",
        "RuntimeError: out of memory",
        "ImportError: flash_attn is not installed",
        "python -m pip install --no-deps triton",
        r"C:\Ann Lee\the program",
        "cats or dogs (big)",
        "Python 3.12",
    ],
)
def test_other_text_is_left_alone(text):
    assert translate(text) == text and phrasebook([text]) == {}


def test_the_phrasebook_finds_strings_in_any_json_value():
    payload = {"a": [1, None, {"b": ("All clear.", "sdpa")}], "Update ComfyUI.": True}
    assert phrasebook(payload) == {"All clear.": "一切正常。"} and phrasebook(None) == {}


@pytest.mark.parametrize("title", TITLES, ids=range(len(TITLES)))
def test_a_title_comes_through_every_sentence_unaltered(title):
    started, label = time.process_time(), f"{title} #12:3"
    for english, translated in sentences.catalogue():
        if ":name}" in translated and len(english) > 40:
            kinds = chinese_catalogue.template(english, translated).kinds
            values = [{"name": label, "ours": "it is missing"}.get(kind, "sage") for kind in kinds]
            said = translate(english.format(*values) + " Update ComfyUI." * english.endswith("."))
            assert said.count(label) == kinds.count("name"), english
            assert not PROSE.search(said.replace(label, "")), english
    assert time.process_time() - started < 5


def test_the_doctors_advice_and_the_scripts_steps_are_chinese_on_described_machines():
    said = []
    grid = itertools.product(GPUS.values(), LAYOUTS, TORCHES[::2] + TORCHES[-1:], STATES.values())
    for arch, layout, release, changes in grid:
        if not arch:
            continue
        install = Install(arch, layout, release, "--use-sage-attention")
        for change in changes:
            change(install)
        said += map(asdict, install.findings())
        try:
            said.append({"result": install_plan.make(install.machine(), install.evidence()).steps})
        except install_plan.NoScript as reason:
            said.append({"result": str(reason)})
    assert len(set(shown(said))) > 100 and still_english(said) == []


def test_build_obstacles_and_rejections_of_ptxas_are_chinese(tmp_path):
    machine = machines.windows(environ={"TRITON_PTXAS_PATH": str(tmp_path)})
    slots = ptxas.choose(machine, tmp_path / "triton")
    slots[0].rejected.append(
        ptxas.Rejection("p.exe", "CUDA toolkit", f"it {process.describe_exit(0xC0000135)}")
    )
    obstacles = building.obstacles(machine, [])
    found = [*ptxas.findings(machine, slots), building.readiness(machine, obstacles)]
    assert len(slots[0].rejected) > 2 and len(obstacles) > 2
    assert still_english([ptxas.status(slots), *map(asdict, found)]) == []


@pytest.mark.parametrize("backend", ["auto", "sage", "fastest", "sparse", "comfy"])
@pytest.mark.parametrize(
    "kernel",
    [
        faulty.Lossy,
        faulty.Unwritten,
        faulty.Raises,
        lambda: faulty.Raises(torch.cuda.OutOfMemoryError("CUDA out of memory")),
    ],
)
def test_routes_and_demotions_are_chinese(enlist, monkeypatch, kernel, backend):
    enlist(kernel())
    described.inject_times(monkeypatch)
    calls.configure(backend=backend)
    calls.router().running = Scope("3", "KSampler")
    for shape in ({}, {}, {"head_dim": 40}, {"dtype": "float32"}, {"mask": "causal_additive"}):
        calls.run(calls.make(**shape))
    report = calls.live_report()
    assert report["calls"] and still_english(report) == []


def test_the_real_backends_and_hooks_are_chinese():
    described.start(arch=61)
    calls.run(calls.make(1024, head_dim=64))
    assert still_english(calls.live_report()) == []


def test_a_failed_self_test_and_the_benchmark_are_chinese(enlist, monkeypatch):
    enlist(faulty.Unwritten(), trusted=False)
    described.inject_times(monkeypatch)
    device, said = torch.device("cpu"), []
    api.current().reporter.self_test_all(lambda text: said.append({"result": text}))
    timed = bench.run(calls.router(), bench.built_in(device)[-2:], device, lambda *_: None)
    report = calls.live_report()
    assert "self-test:sage" in [finding["id"] for finding in report["findings"]]
    assert still_english([report, timed, said]) == []


def test_mistakes_in_the_settings_are_chinese(home):
    home.mkdir(exist_ok=True)
    (home / "settings.json").write_text('{"guards": 3, "x{0}": 1, "backend": "a", "precision": 0}')
    report = calls.live_report()
    assert len(report["findings"]) >= 3 and still_english(report) == []
    assert "'x{0}' 不是设置项" in "".join(page.with_chinese(report)["zh"].values())


class NoInputs:
    inputs = sources = staticmethod(lambda node_id: {})


@pytest.mark.parametrize(
    "message",
    [
        "stand-in for flash_attn",
        "No module named 'flash_attn'",
        "No module named 'triton'",
        "No module named 'sageattention'",
        "Unsupported CUDA architecture",
        "ptxas",
        "No operator found",
        "No execution plans",
        "<sageattention>",
        "<router>",
        "anything else",
    ],
)
def test_a_nodes_failure_is_chinese_and_its_detail_is_left_alone(message):
    finding = node_failures.explain(Scope("3", "KSampler"), NoInputs, RuntimeError(message))
    assert still_english({"summary": finding.summary, "fix": finding.fix}) == []
    assert translate(finding.detail) == finding.detail


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Stands in for locales/zh."""
    caches = chinese._catalogue, chinese._translated
    monkeypatch.setattr(chinese_catalogue, "FOLDER", tmp_path / "zh")
    for each in caches:
        each.cache_clear()
    yield tmp_path / "zh"
    for each in caches:
        each.cache_clear()


def test_a_missing_catalogue_leaves_english(folder):
    assert page.with_chinese({"text": "All clear."}) == {"text": "All clear.", "zh": {}}


@pytest.mark.parametrize(
    "damage",
    [b"", b"{", b"\xff\xfe\x00", b"[1]", b"[" * 10**5, b'{"All clear.": 1, "runs {0}": "{1}"}'],
    ids=range(6),
)
def test_a_damaged_file_costs_only_its_own_sentences(folder, damage):
    folder.mkdir()
    (folder / "messages-a.json").write_bytes(damage)
    (folder / "messages-b.json").write_text(json.dumps({"Install gcc.": "装"}))
    assert phrasebook(["All clear.", "runs sage", "Install gcc."]) == {"Install gcc.": "装"}


def test_it_needs_no_torch():
    code = "import sys; from support import pack; sys.modules['torch'] = None\n"
    code += "assert not pack.module('runtime.reporting.chinese').translate('All clear.').isascii()"
    subprocess.run([sys.executable, "-c", code], cwd=pack.ROOT / "tests", check=True)
