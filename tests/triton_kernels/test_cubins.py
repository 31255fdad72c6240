"""The shipped cubins: whole, fresh, and refused with a reason where they cannot be trusted."""

import importlib
import random
import shutil
import struct
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from attention_router.kernels import installed, tile_picks, triton_kernels
from attention_router.kernels.backends import own
from attention_router.kernels.call import NO_MASK, Call, Sparsity
from attention_router.kernels.contract import Traits
from attention_router.kernels.segments import Cuts, Segments
from attention_router.kernels.triton_kernels import constants, cubins, int8, sparse
from support import calls, described, pack
from support.reasons import codes

OWN = ("triton", "int8", "int8_pv_fp16", "int8_pv_int8", "sparse")


@pytest.fixture
def build(monkeypatch):
    monkeypatch.syspath_prepend(pack.ROOT / "scripts")
    return importlib.import_module("build_kernels")


@pytest.fixture
def no_triton(monkeypatch):
    monkeypatch.setattr(own, "can_compile", lambda: False)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A copy of the kernels' folder, for the test to spoil."""
    monkeypatch.setattr(cubins, "FOLDER", shutil.copytree(cubins.FOLDER, tmp_path / "kernels"))
    monkeypatch.setattr(cubins, "shipped", cubins.shipped.__wrapped__)
    return cubins.FOLDER


def refusals(name="int8", **gpu):
    router = described.start(**gpu)
    return codes(router.kernels[name].device_refusals(router.hardware.main_device()))


@pytest.mark.parametrize("arch", cubins.ARCHS)
def test_each_archive_is_fresh_and_holds_just_what_calls_need_for_its_own_gpu(build, arch):
    archive = cubins.shipped(arch)
    assert not archive.problem, "Rebuild them: python scripts/run.py kernels"
    assert archive.cubins.keys() == {variant.name for variant in build.variants_for(arch)}
    for cubin in archive.cubins.values():
        (flags,) = struct.unpack_from("<I", cubin.code, 48)
        built_for = flags >> 8 & 255 if cubin.code[8] > 7 else flags & 255  # by the ABI's version
        assert cubin.code.startswith(b"\x7fELF") and built_for in (arch, cubins.BUILDS_ON.get(arch))
        assert cubin.shared <= build.SHARED_KIB[arch] * 1024
        assert b"/tmp" not in cubin.code and b".py" not in cubin.code[-4096:]


def test_they_total_at_most_8_mb():
    assert 0 < sum(path.stat().st_size for path in cubins.path_of(86).parent.iterdir()) <= 8e6


def any_call(draw):
    def length():
        return draw.choice([draw.randint(1, 70), draw.randint(1, 1300), draw.randint(1, 20000)])

    def empty(*sizes, dtype):
        return torch.empty(sizes, dtype=dtype, device="meta")

    kind = draw.choice(["none", "causal", "mask", "mask", "segments"])
    batch, heads = 1 if kind == "segments" else draw.randint(1, 2), draw.choice([1, 2, 3, 7])
    dtype = draw.choice([torch.float16, torch.bfloat16])
    width = draw.choice([draw.randint(1, 128), 64, 128])
    q = empty(batch, heads, length(), width, dtype=dtype)
    k = empty(batch, draw.choice([1, heads]), length(), width, dtype=dtype)
    call = Call(q, k, k, is_causal=kind == "causal", enable_gqa=True)
    if kind == "mask":
        axes = (draw.choice([1, size]) for size in (*q.shape[:3], k.shape[2]))
        mask = empty(*axes, dtype=draw.choice([torch.bool, dtype, torch.float32]))
        return calls.with_bias(call, mask)
    if kind == "segments":
        offsets = [empty(4, dtype=torch.int32)] * 2
        cuts = (Cuts("", at, x.shape[2], x.shape[2]) for at, x in zip(offsets, (q, k), strict=True))
        return call.replace(mask=Segments(*cuts, draw.random() < 0.5))
    return call


@pytest.mark.parametrize("arch", cubins.ARCHS)
def test_no_length_width_grouping_or_mask_needs_another_cubin(build, arch, monkeypatch):
    monkeypatch.setattr(sparse._Sparse, "__call__", lambda *_: _[1])  # binding is what counts
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # none for meta tensors
    draw, variants = random.Random(arch), ("fp16", "int8", "fp8")[: 2 + (arch >= 89)]
    with build.recording(arch) as seen:
        for _ in range(250):
            call, values = any_call(draw), draw.choice(variants)
            for job in "exact", f"int8 {values}", f"sparse {values}":
                monkeypatch.setitem(tile_picks.picks, (job, -1), draw.randrange(3))
            triton_kernels.repair(triton_kernels.attend(call), call, call.q, tolerance=0.06)
            if call.mask.tensor is None or call.mask.tensor.shape[1:3] == (1, 1):
                int8.attend(call, values)
            if call.mask is NO_MASK and call.q.shape[3] >= 32:
                sparse.attend(call, Sparsity(0.3, values))
    assert len(seen) > 150
    assert {variant.name for variant in seen} - cubins.shipped(arch).cubins.keys() == set()


@pytest.mark.parametrize("damage", ["cut short", "a flipped bit", "empty", "missing", "a page"])
def test_a_damaged_archive_is_named_and_other_cards_are_not_affected(folder, no_triton, damage):
    data = bytearray((path := cubins.path_of(86)).read_bytes())
    data[len(data) // 2] ^= damage == "a flipped bit"
    spoilt = {"cut short": data[:-9], "empty": b"", "a page": b"<html>Not found</html>"}
    path.write_bytes(spoilt.get(damage, data))
    if damage == "missing":
        path.unlink()
    assert refusals() == refusals(arch=89) == ["refusal.cubins_damaged"] and not refusals(arch=90)
    assert "sm86.tar.xz" in str(cubins.shipped(86).problem)


def test_a_self_test_of_tritons_builds_does_not_vouch_for_the_shipped_ones(folder):
    router = described.start()
    kernel, device = router.kernels["triton"], router.hardware.main_device()
    shipped = router.self_tests.key(kernel, device)
    cubins.path_of(86).unlink()
    assert router.self_tests.key(kernel, device) != shipped


@pytest.mark.parametrize("file", ["primitives.py", "sparse/sparse_kernels.py", "compiler.py"])
def test_an_edited_kernel_is_compiled_anew_or_refused_and_never_stale(folder, monkeypatch, file):
    (folder / file).write_text((folder / file).read_text().replace("0", "1", 1))
    assert cubins.shipped(86).cubins == {}
    monkeypatch.setattr(own, "can_compile", lambda: True)
    assert refusals() == []
    monkeypatch.setattr(own, "can_compile", lambda: False)
    assert refusals() == ["refusal.cubins_stale"]


def test_so_is_an_edited_constant_but_not_a_checkout_with_windows_line_ends(folder, monkeypatch):
    for path in folder.rglob("*.py"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert cubins.shipped(86).cubins
    monkeypatch.setattr(constants, "GOLDEN_STEP", 3)
    assert not cubins.shipped(86).cubins


@pytest.mark.parametrize("name", OWN)
def test_with_no_triton_they_take_each_card_that_they_were_built_for(no_triton, name):
    assert [refusals(name, arch=arch, driver_cuda=12) for arch in cubins.ARCHS] == [[]] * 5
    assert refusals(name, arch=130) == ["refusal.arch_unknown"]
    assert refusals(name, driver_cuda=11) == ["refusal.driver_old"]
    assert refusals(name, arch=75) and refusals(name, kind="rocm")


@pytest.mark.parametrize(("dtype", "head_dim"), [("float32", 64), ("float16", 160)])
def test_a_call_that_is_not_shipped_needs_a_triton_that_works(monkeypatch, dtype, head_dim):
    router, call = described.start(), calls.make(head_dim=head_dim, dtype=dtype)
    kernel, signature = router.kernels["triton"], calls.signature(call)
    monkeypatch.setattr(installed, "location", lambda _: pack.ROOT)
    monkeypatch.setattr(installed, "version", lambda _: "3.3.1.post19")
    assert kernel.refusals(signature) == []
    assert codes(kernel.refusals(signature, Traits(compiles=False))) == ["refusal.triton_failed"]
    for version in "3.2.0.post21", installed.UNKNOWN:
        monkeypatch.setattr(installed, "version", lambda _, version=version: version)
        assert codes(kernel.refusals(signature)) == ["refusal.not_shipped"]
    calls.configure(backend="triton")
    assert torch.equal(calls.run(call), calls.exact(call)) and calls.counts() == {"sdpa": 1}


def test_the_backends_load_without_triton_and_do_not_import_it():
    code = """
import sys
from contextlib import nullcontext
sys.modules["triton"] = None
from support import described, pack
pack.module("kernels.installed").location = lambda name: name == "torch" and pack.ROOT / "LICENSE"
router = described.start()
device = router.hardware.main_device()
assert not any(router.builds.device_refusals(router.kernels[name], device) for name in sys.argv[1:])
"""
    subprocess.run([sys.executable, "-c", code, *OWN], cwd=pack.ROOT / "tests", check=True)
