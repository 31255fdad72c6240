"""The pack as pip installs it, and the documents that are generated from its code."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata

import pytest
from attention_router.kernels.registry import ADAPTERS
from attention_router.runtime.system import settings
from packaging.requirements import Requirement
from support import pack

USE = """
import attention_router, torch, sys
assert torch.nn.functional.scaled_dot_product_attention is torch._C._nn.scaled_dot_product_attention
attention_router.install()
x = torch.ones(1, 2, 8, 16)
torch.nn.functional.scaled_dot_product_attention(x, x, x)
print(attention_router.__file__, attention_router.report()["calls"][0]["count"])
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_installed_from_git_it_holds_every_file_and_works_outside_a_checkout(tmp_path):
    source, site = pack.copy_to(tmp_path / "source"), tmp_path / "site"
    pip = [sys.executable, "-m", "pip", "-q"]
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.org"]
    for words in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "All"]):
        run("git", *words, cwd=source)
    run(*pip, "install", "--no-deps", "--no-compile", "--target", site, f"git+{source.as_uri()}")
    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    assert (
        run(sys.executable, "-c", USE, **options).strip()
        == f"{site / 'attention_router' / '__init__.py'} 1"
    )
    assert (
        run(sys.executable, "-m", "attention_router", "--version", **options).strip()
        == settings.VERSION
    )
    command = shutil.which("attention-router", path=str(site / "bin"))
    assert json.loads(run(command, "doctor", "--json", **options))["format"] == 1
    assert f"attention_router-{settings.VERSION}.dist-info" in os.listdir(site)
    for folder in ("kernels", "locales", "messages", "runtime", "nodes", "web"):
        ours, theirs = (
            {p.relative_to(root) for p in (root / folder).rglob("*.*") if p.suffix != ".pyc"}
            for root in (source, site / "attention_router")
        )
        assert ours == theirs


def test_installing_the_requirements_can_replace_nothing_and_cannot_pull_in_torch():
    waiting = list(map(Requirement, (pack.ROOT / "requirements.txt").read_text().splitlines()))
    assert waiting and not any(each.specifier or each.extras or each.url for each in waiting)
    pulled = set()
    while waiting:
        each = waiting.pop()
        if each.name not in pulled and (not each.marker or each.marker.evaluate({"extra": ""})):
            pulled.add(each.name)
            waiting += map(Requirement, metadata.requires(each.name) or ())
    assert not pulled & {"torch", "triton", "numpy"}


def test_the_support_table_matches_the_declarations():
    printed = run(sys.executable, pack.ROOT / "scripts" / "support_table.py").splitlines()
    lines = (pack.ROOT / "docs" / "routing.md").read_text("utf-8").splitlines()
    start = lines.index(printed[0])
    assert len(printed) == 2 + len(ADAPTERS) and lines[start:][: len(printed) + 1] == [*printed, ""]


def test_links_in_the_documents_lead_to_a_file_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.+)", page.read_text("utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}

    pages = [*pack.ROOT.glob("*.md"), *pack.ROOT.glob("docs/*.md")]
    links = [
        (page.parent / (file or page.name), anchor)
        for page in pages
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text("utf-8"))
    ]
    broken = [(to, at) for to, at in links if not to.exists() or (at and at not in anchors(to))]
    assert links and broken == []
