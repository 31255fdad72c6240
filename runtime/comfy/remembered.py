"""The settings that are remembered for model files, in models.json."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ...messages.message import Text, said_by, say
from ..calls.choice import Choice
from ..system import storage
from ..system.findings import Finding
from ..system.storage import Home, UnreadableFile
from .graph import Graph, output_types
from .selectors import MEDIA, WIDGETS, Selection, Selectors, parse_choice

MOST_BYTES = 2**20
# An input that no node declares. It puts a remembered setting into the key of ComfyUI's cache.
MARK = "attention_router_remembered"
# What a mistake was meant to say is not known, so it may cost speed, but never exactness.
_AFTER_MISTAKE = Choice("sdpa", say("who.bad_models_file"), is_remembered=True)


class Entry(NamedTuple):
    """One model's setting."""

    model: str  # as the file spells it
    choice: Choice
    mistake: Text = ""


def _key(model: str) -> str:
    """Spells a model's file the same on Windows and on Linux."""
    return model.strip().replace("\\", "/").casefold()


def _lowered(content: Mapping[str, Any]) -> dict[str, Any]:
    return {name.strip().lower(): value for name, value in content.items()}


def _entry(model: str, given: object) -> Entry:
    try:
        values = _lowered(given) if isinstance(given, dict) else {}
        if any(each < " " for each in model):  # as "wan\new.gguf" is read
            raise ValueError(say("models.backslash"))
        if "backend" not in values:
            raise ValueError(say("models.no_backend"))
        if unknown := [name[:60] for name in values if name not in WIDGETS]:
            raise ValueError(say("models.unknown_input", names=unknown[:5], inputs=list(WIDGETS)))
        choice = parse_choice(values, say("who.remembered", model_file=model))
        return Entry(model, replace(choice, is_remembered=True))
    except ValueError as error:
        return Entry(model, _AFTER_MISTAKE, said_by(error))


@dataclass(frozen=True)
class Remembered:
    """What the file held when it was read. One prompt keeps one of these throughout."""

    entries: dict[str, Entry] = field(default_factory=dict)
    is_unreadable: bool = False

    def _of(self, models: Iterable[str]) -> list[Choice | None]:
        if self.is_unreadable:
            return [_AFTER_MISTAKE if each else None for each in models]
        entries = (self.entries.get(_key(each)) if each else None for each in sorted(models))
        return [each and each.choice for each in entries]

    def choice_for(self, selection: Selection) -> Choice | None:
        """Returns what decides a node's attention: its selector, or else its model's setting.

        A node with several models gets a remembered setting only if they all have that one.
        """
        choices = self._of(selection.models)
        if selection.main or selection.doubts or not choices:
            return selection.main
        if _AFTER_MISTAKE in choices:
            return _AFTER_MISTAKE
        return choices[0] if len({each and each.terms for each in choices}) == 1 else None

    def mark(self, prompt: dict[str, Any], precision: str) -> None:
        """Adds each sampler's setting to its inputs, so that ComfyUI reuses no other's result."""
        for node in prompt.values():
            node.get("inputs", {}).pop(MARK, None)  # it may come from a saved picture
        if not (self.entries or self.is_unreadable):
            return
        graph = Graph(prompt, {})
        selectors = Selectors(graph, output_types)
        for node_id in prompt:
            if {"LATENT", *MEDIA}.intersection(output_types(graph.class_of(node_id))):
                with suppress(ValueError):  # a selector's, which fails when it runs
                    selection = selectors.of(node_id)
                    terms = [each.terms for each in self._of(selection.models) if each]
                    if terms and not selection.main:
                        graph.inputs(node_id)[MARK] = f"{terms} {precision}"

    def listed(self, deciders: Collection[Text]) -> list[dict[str, Any]]:
        """Lists the entries for the report. One `ran` if it is among those who decided a call."""
        return [
            {
                "model": model,
                "setting": _in_words(choice) if not mistake else say("models.mistaken"),
                "ran": not mistake and choice.source in deciders,
            }
            for model, choice, mistake in self.entries.values()
        ]


def _in_words(choice: Choice) -> Text:
    if choice.backend != "sparse":
        return choice.backend
    if choice.sparse.keep:
        return say("models.sparse_share", keep=choice.sparse.keep)
    return say("models.sparse_budget", budget=choice.sparse.error_budget)


class ModelsFile:
    """Reads and edits models.json, which users edit too, and which ComfyUIs may share."""

    def __init__(self, home: Home) -> None:
        self.path, self._findings = home.folder / "models.json", home.findings

    def _content(self, strict: bool) -> dict[str, Any]:
        """Returns the file's content, which has `models`. Raises UnreadableFile."""
        content = _lowered(storage.read_object(self.path, MOST_BYTES, strict))
        is_empty = content.keys() <= {"format"}
        if not isinstance(content.setdefault("models", {} if is_empty else None), dict):
            raise UnreadableFile(say("models.no_models"))
        return content

    def read(self) -> Remembered:
        """Reads the file, and makes a finding of each mistake in it."""
        entries: dict[str, Entry] = {}
        path, problems, is_unreadable = self.path, [], False
        try:
            for model, given in self._content(strict=True)["models"].items():
                entry = _entry(model, given)
                if entries.setdefault(_key(model), entry).choice.terms != entry.choice.terms:
                    entries[_key(model)] = Entry(model, _AFTER_MISTAKE, say("models.twice"))
        except UnreadableFile as error:
            is_unreadable, cause = True, said_by(error)
            problems.append(
                Finding.of("models.unreadable", "warning", "models", "file", path=path, cause=cause)
            )
        for number, (model, _, mistake) in enumerate(entries.values(), 1):
            if mistake:
                summary = say("models.bad_entry", path=path, model_file=model, mistake=mistake)
                fix = say("models.correct_entry")
                problems.append(Finding("models", "warning", summary, fix, subject=number))
        self._findings.withdraw("models", keep=problems[:10])
        for problem in problems[:10]:
            self._findings.note(problem)
        return Remembered(entries, is_unreadable)

    def save(self, changes: Mapping[str, dict[str, Any] | None]) -> None:
        """Sets these entries, or with None removes them. Raises ValueError with the cause."""
        with storage.editing(self.path):
            content, changed = self._content(strict=False), set(map(_key, changes))
            kept = {x: entry for x, entry in content["models"].items() if _key(x) not in changed}
            content["models"] = kept | {x: entry for x, entry in changes.items() if entry}
            storage.write_object(self.path, content, MOST_BYTES)
