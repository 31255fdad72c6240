"""The catalogues against each other and against the source, and how a message gets its words."""

import ast
import copy
import json
from dataclasses import asdict
from string import Formatter

import pytest
from attention_router.messages import message as catalogue
from attention_router.messages.message import as_json, from_json, in_words, said_by, say
from attention_router.runtime.system.findings import Finding
from support import pack

ENGLISH = catalogue.templates("en")
UNSPOKEN = {"count", "node_id", "node_type", "axis"}  # a template need not put these into words


def placeholders(template):
    forms = [template] if isinstance(template, str) else template.values()
    return {name for form in forms for _, name, *_ in Formatter().parse(form) if name}


def said_by_a_finding(call):
    """Its summary and its fix share the values, each of which one of them must use."""
    code, given = ast.literal_eval(call.args[0]), {each.arg for each in call.keywords}
    names, fix = given - {"fix", "command", "detail"}, f"{code}.fix"
    if fix in ENGLISH and "fix" not in given:
        yield fix, names & placeholders(ENGLISH[fix])
        names -= placeholders(ENGLISH[fix]) - placeholders(ENGLISH[code])
    yield code, names


def calls_in_source():
    for folder in ("kernels", "nodes", "runtime"):
        for path in (pack.ROOT / folder).rglob("*.py"):
            nodes = ast.walk(ast.parse(path.read_bytes()))
            yield from ((path, node) for node in nodes if isinstance(node, ast.Call))


def said_in_source():
    for path, call in calls_in_source():
        name = ast.unparse(call.func)
        if name == "Finding.of":
            yield from said_by_a_finding(call)
        elif name == "Cause.of":
            code = ast.literal_eval(call.args[0])
            yield code, {each.arg for each in call.keywords}
            yield f"{code}.fix", {"option"} & placeholders(ENGLISH[f"{code}.fix"])
        elif name == "say" and (path.name, ast.unparse(call.args[0])) != ("findings.py", "code"):
            yield ast.literal_eval(call.args[0]), {each.arg for each in call.keywords}


@pytest.mark.parametrize("language", catalogue.languages())
def test_every_language_has_every_code_once_with_the_same_placeholders(language):
    own, files = catalogue.templates(language), (catalogue.LOCALES / language).glob("messages/*")
    pairs = (json.loads(file.read_bytes(), object_pairs_hook=list) for file in files)
    assert sum(map(len, pairs)) == len(own) and own.keys() == ENGLISH.keys()
    assert [
        c for c in own if placeholders(own[c]) - {"count"} != placeholders(ENGLISH[c]) - {"count"}
    ] == []


def test_the_source_says_every_code_and_no_other_with_its_values():
    said = list(said_in_source())
    assert {code for code, _ in said} == {c for c in ENGLISH if not c.startswith("joint.")}
    assert [c for c, names in said if names - UNSPOKEN != placeholders(ENGLISH[c]) - UNSPOKEN] == []


def test_every_finding_gives_its_kind_apart_from_its_subject():
    made = [x for _, x in calls_in_source() if ast.unparse(x.func) in ("Finding", "Finding.of")]
    kinds = [ast.unparse(x.args[2 if isinstance(x.func, ast.Attribute) else 0]) for x in made]
    assert len(kinds) > 100 and [kind for kind in kinds if ":" in kind or "{" in kind] == []


def test_a_finding_takes_its_fix_by_convention_and_has_no_words_or_title_in_its_id():
    selector = say("who.selector", node_id="7", title="My secret")
    found = Finding.of("run.sparsity_dropped", "warning", "kind", selector, "a", node=selector)
    assert found.id == "kind:7:a" and found.fix.code == "run.sparsity_dropped.fix"
    assert (
        Finding("kind", "info", "", subject=say("hook.running_node")).id == "kind:hook.running_node"
    )
    assert Finding.of("run.guards_off", "info", "kind", fix="Other.").fix == "Other."


@pytest.fixture
def french(tmp_path, monkeypatch):
    """A language is only files."""
    added = {
        "en": {"a": "{who} ran {count:,} of {names}", "b": {"one": "a call", "other": "calls"}},
        "fr": {"a": "{who} : {count:,} de {names:and}", "joint.and": " et "},
    }
    for language, templates in added.items():
        (tmp_path / language / "messages").mkdir(parents=True)
        (tmp_path / language / "messages/a.json").write_text(
            json.dumps({"joint.list": ", ", **templates})
        )
    monkeypatch.setattr(catalogue, "LOCALES", tmp_path)
    for name in ("languages", "templates"):
        monkeypatch.setattr(catalogue, name, getattr(catalogue, name).__wrapped__)


def test_values_nest_and_users_text_stays_as_it_is(french):
    message = say("a", who="{names} <b>", count=1200, names=[say("b", count=1), say("b", count=2)])
    assert str(message) == message.words("../en") == "{names} <b> ran 1,200 of a call, calls"
    assert in_words({"key": (message,)}, "fr") == {
        "key": ["{names} <b> : 1,200 de a call et calls"]
    }


def test_it_stays_data_through_json_dataclasses_and_exceptions(french):
    message = say("a", who=say("b", count=1), count=2, names=("x", pack.ROOT))
    assert json.loads(json.dumps([message], default=as_json), object_hook=from_json) == [message]
    assert asdict(Finding("id", "info", message))["summary"] == copy.deepcopy(message) == message
    assert said_by(ValueError(message)) is message and str(ValueError(message)) == str(message)


def test_a_stored_message_that_this_release_does_not_know_still_shows(french):
    assert str(say("gone", count=1)) == "gone" and str(say("a", who="x")) == "x ran ? of ?"
