"""models.json: what people write in it, and two ComfyUIs that write to it."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from attention_router.runtime.calls.caller import DIFFUSION
from attention_router.runtime.comfy.remembered import ModelsFile
from attention_router.runtime.comfy.selectors import Selection
from attention_router.runtime.routing.request import request_for
from attention_router.runtime.system.host import Host
from attention_router.runtime.system.settings import Settings
from attention_router.runtime.system.storage import Home

SPARSE = {"backend": "sparse", "error_budget": 0.04}


def read(folder, text, model="a.sft"):
    (folder / "models.json").write_bytes(text if isinstance(text, bytes) else text.encode())
    home = Home(folder)
    choice = ModelsFile(home).read().choice_for(Selection(models=frozenset([model])))
    return choice, [each.id for each in home.findings.listed()]


def with_entry(entry):
    return json.dumps({"format": 1, "models": {"a.sft": entry, "b.sft": SPARSE}})


@pytest.mark.parametrize(
    "text",
    [
        with_entry(SPARSE),
        with_entry(SPARSE).encode("utf-16"),
        '{"Models": {" A.sft ": {"Backend": " Sparse", "error_budget": "0.04"}}}',
    ],
)
def test_an_entry_is_read_as_people_type_it(tmp_path, text):
    choice, findings = read(tmp_path, text)
    assert (choice.backend, choice.sparse.error_budget, findings) == ("sparse", 0.04, [])


@pytest.mark.parametrize(
    "entry",
    [
        *("sparse", None, [SPARSE], {}, {"error_budget": 0.04}, {"backend": "sdap"}),
        *({**SPARSE, "error_budget": x} for x in (4, "4%", "0,04", True, None, float("nan"))),
        {"backend": "sparse", "budget": 0.01},
        {"backend": "sage", "start_percent": 0.9, "end_percent": 0.1},
        {"backend": "sage", "on_unsupported": []},
    ],
    ids=str,
)
def test_a_bad_entry_gives_a_finding_and_runs_exact_and_the_others_hold(tmp_path, entry):
    choice, findings = read(tmp_path, with_entry(entry))
    assert (choice.backend, findings) == ("sdpa", ["models:1"])
    assert read(tmp_path, with_entry(entry), "b.sft")[0].backend == "sparse"


@pytest.mark.parametrize(
    "text",
    [
        *("", "{", "[]", '{"models": []}', '{"a.sft": {"backend": "sdpa"}}', '{"format": 2}'),
        '{"models": {"a.sft": {"backend": "sdpa"}, "A.SFT": {"backend": "sparse"}}}',
    ],
)
def test_a_file_that_cannot_be_understood_runs_exact(tmp_path, text):
    choice, findings = read(tmp_path, text)
    assert choice.backend == "sdpa" and len(findings) == 1


def test_a_single_backslash_in_a_name_is_named(tmp_path):
    assert read(tmp_path, r'{"models": {"wan\new.gguf": {"backend": "sdpa"}}}')[1] == ["models:1"]


def test_a_broken_file_is_left_alone_and_other_entries_are_kept(tmp_path):
    read(tmp_path, "{ my notes")
    with pytest.raises(ValueError, match="left as it is"):
        ModelsFile(Home(tmp_path)).save({"a.sft": SPARSE})
    read(tmp_path, json.dumps({"note": "mine", "models": {"odd": 5, "A.sft": SPARSE}}))
    with ThreadPoolExecutor(4) as pool:
        changes = [{"a.sft": None}, *({f"{n}.sft": SPARSE} for n in range(12))]
        list(pool.map(lambda each: ModelsFile(Home(tmp_path)).save(each), changes))
    models = {"odd": 5} | {f"{n}.sft": SPARSE for n in range(12)}
    stored = json.loads((tmp_path / "models.json").read_bytes())
    assert stored == {"format": 1, "note": "mine", "models": models}


def test_it_leaves_a_vae_exact_and_a_model_its_own_sparse_attention(tmp_path):
    choice, _ = read(tmp_path, with_entry(SPARSE))
    assert request_for(choice, DIFFUSION._replace(limit="role"), Host(), Settings()).exact_because
    own = DIFFUSION.fallback._replace(owner="preference", runs="sparse")
    assert request_for(
        choice, DIFFUSION._replace(model_function=own), Host(), Settings()
    ).without_model
