"""Edits to ComfyUI and SageAttention that the router makes needless."""

import shutil

import pytest
from attention_router.kernels import installed
from attention_router.runtime.doctor.examination import hand_edits
from support import installing, server
from support.machines import by_id, windows


def test_an_edited_sage_core_is_found_even_at_the_same_size(tmp_path, monkeypatch):
    pytest.importorskip("sageattention")
    for path in installed.location("sageattention").parent.glob("sageattention*"):
        shutil.copytree(path, tmp_path / path.name)
    monkeypatch.syspath_prepend(tmp_path)
    assert list(hand_edits(windows())) == []
    core = tmp_path / "sageattention" / "core.py"
    core.write_bytes(core.read_bytes().replace(b"128", b"256"))
    assert list(by_id(hand_edits(windows()))) == ["hand-patch:sage"]


@pytest.mark.parametrize("checkout", server.checkouts(), ids=lambda path: path.name)
def test_an_edited_ops_file_is_found_and_a_stock_one_is_not(checkout, tmp_path):
    lines = (checkout / "comfy/ops.py").read_text("utf-8").splitlines(keepends=True)
    (tmp_path / "comfy").mkdir()
    (tmp_path / "comfy/ops.py").write_text(
        "".join("#" * ("CUDNN_ATT" in line) + line for line in lines), "utf-8"
    )
    assert "hand-patch:ops" not in by_id(hand_edits(windows(comfyui=checkout)))
    assert not by_id(hand_edits(windows(comfyui=tmp_path)))["hand-patch:ops"].command
    installing.write(tmp_path, {".git/HEAD": "", "bin/git.exe": ""})
    with_git = windows(comfyui=tmp_path, environ={"PATH": str(tmp_path / "bin")})
    assert "checkout" in by_id(hand_edits(with_git))["hand-patch:ops"].command
