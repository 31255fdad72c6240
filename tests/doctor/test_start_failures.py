"""The filter that learns of failed packs from ComfyUI's log, and the record that it keeps."""

import json
import logging
import subprocess
import sys

import pytest
from attention_router.runtime.doctor import start_failures
from attention_router.runtime.doctor.start_failures import Listener, Record
from support import installing, machines, pack

TABLE = ("\nImport times for custom nodes:", "   0.1 seconds (IMPORT FAILED): {}", "")


@pytest.fixture
def listener(caplog):
    caplog.set_level(logging.INFO)
    logging.root.addFilter(added := Listener(Record(), bool))
    yield added
    logging.root.removeFilter(added)


def load(folder, source, line="Cannot import {} module for custom nodes: it failed"):
    """Runs a pack, and logs its error as ComfyUI does."""
    installing.write(folder, {"__init__.py": source})
    try:
        exec(compile(source, folder / "__init__.py", "exec"), {})  # noqa: S102
    except Exception:
        logging.warning(line.format(folder))


def advice():
    startup = start_failures.gather(None, on_gpu=False, can_start=True)
    return machines.advice(machines.windows(), startup=startup)


@pytest.mark.parametrize(
    "line",
    [
        "Cannot import {} module for custom nodes: it failed",
        "Error while calling comfy_entrypoint in {}: it failed",
    ],
)
def test_a_pack_that_says_it_lacks_triton_is_heard_without_its_own_words(listener, tmp_path, line):
    load(folder := tmp_path / "my pack", "raise RuntimeError('sk-123 needs Triton')", line)
    for each in TABLE:
        logging.info(each.format(folder))
    (finding,) = advice().values()
    assert (finding.id, finding.detail) == ("start:own:my pack", "RuntimeError: ...Triton...")


def test_a_packs_own_mistake_in_a_call_of_torch_is_left_unsaid(listener, tmp_path):
    load(tmp_path, "import torch; torch.load('no such model.pt')")
    for each in TABLE:
        logging.info(each.format(tmp_path))
    assert listener.record.traces and advice() == {}


def test_a_log_that_never_lists_the_packs_is_not_all_clear(listener):
    logging.info("Some other heading")
    assert list(advice()) == ["unseen:packs"]


def test_the_filter_neither_raises_nor_changes_a_record(tmp_path):
    listener = Listener(Record(), lambda: 1 / 0)
    failed = f"Cannot import {tmp_path} module for custom nodes: %s"
    for message, arguments in ((failed, ("why",)), ("%d", ("text",)), (None, ()), (b"\xff", ())):
        record = logging.LogRecord("root", logging.WARNING, "nodes.py", 1, message, arguments, None)
        before = dict(vars(record))
        try:
            raise ImportError("triton")
        except ImportError:
            assert listener.filter(record) is True
        assert vars(record) == before
    assert list(listener.record.traces) == [str(tmp_path)]


@pytest.mark.parametrize("damage", [{"traces": {"": {}}}, {"time": "soon"}, {"planters": 1}])
def test_a_damaged_record_is_ignored(home, damage):
    Record().save(home)
    assert start_failures.stored()
    file = home / start_failures.FILE
    file.write_text(json.dumps(json.loads(file.read_text()) | damage))
    assert start_failures.stored() is None


@pytest.mark.parametrize("file", ["__init__.py", "runtime/doctor/start_failures.py"])
def test_the_prestartup_script_gets_past_a_fault_of_ours(tmp_path, file):
    copy = pack.copy_to(tmp_path / "router")
    (copy / file).write_text("1 / 0")
    command = [sys.executable, "-I", copy / "prestartup_script.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped its prestartup script: ZeroDivision" in done.stderr
