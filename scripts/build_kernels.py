"""Compiles the kernels that the pack ships. Run it as `scripts/run.py kernels`, which pins Triton.

It needs no GPU: it makes one call of each kind on the CPU, and notes what each would launch.
"""

from __future__ import annotations

import argparse
import importlib
import io
import json
import lzma
import multiprocessing
import os
import random
import sys
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from run import COMPILER, ROOT

sys.path.insert(0, str(ROOT / "tests"))
pack: Any = importlib.import_module("support.pack")
pack.load()
exact, cubins, launch, tiles, int8, sparse = (
    pack.module(f"kernels.triton_kernels{name}")
    for name in ("", ".cubins", ".launch", ".tiles", ".int8", ".sparse")
)
samples, picks = pack.module("runtime.calls.samples"), pack.module("kernels.tile_picks")
Call, Sparsity = (getattr(pack.module("kernels.call"), name) for name in ("Call", "Sparsity"))

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 120: 99}
# Queries and keys on each side of every length at which another kernel or tile is chosen.
LENGTHS = (1, 8), (1, 4096), (600, 600), (16384, 8)
SEGMENTS = (8, 8), (8, 2100), (8, 16384)
Job = Callable[[Any], object]


def _checked(call: Any) -> None:
    exact.repair(exact.attend(call), call, torch.zeros(4, dtype=torch.int32), tolerance=1.0)


def _with_each_mask(call: Any) -> Iterator[Any]:
    yield call
    yield Call(*call.qkv, is_causal=True)
    for rows, dtype in product((1, call.q.shape[2]), (torch.bool, call.q.dtype, torch.float32)):
        yield Call(*call.qkv, torch.ones(rows, call.k.shape[2], dtype=dtype))


def _calls(arch: int) -> Iterator[tuple[str, Job, Any]]:
    """Yields each kind of call, with its function and the name under which its tiles are picked."""
    variants = ("fp16", "int8", "fp8") if arch >= 89 else ("fp16", "int8")
    for dtype, head_dim in product(("float16", "bfloat16"), (64, 128)):
        shape = samples.Shape("", 1, 1, 1, 600, 600, head_dim, dtype)
        for q_len, kv_len in LENGTHS:
            plain = samples.random_call(replace(shape, q_len=q_len, kv_len=kv_len), "cpu")
            yield from (("exact", _checked, call) for call in _with_each_mask(plain))
        in_segments = [samples.random_varlen(shape, lengths, "cpu") for lengths in SEGMENTS]
        yield from (("exact", _checked, call) for call in in_segments)
        masks = None, "causal", "key_padding"
        calls = [samples.random_call(replace(shape, mask=mask), "cpu") for mask in masks]
        for values in variants:
            for call in *calls, in_segments[0]:
                yield f"int8 {values}", partial(int8.attend, values=values), call
            some = partial(sparse.attend, sparsity=Sparsity(0.5, values))
            yield f"sparse {values}", some, calls[0]


@contextmanager
def recording(arch: int) -> Iterator[set[Any]]:
    """Makes the calls in its block launch nothing, and gathers their variants for such a GPU."""
    seen: set[Any] = set()

    def launcher(variant: Any, *_: object) -> Callable[..., None]:
        seen.add(variant)
        return lambda *tensors, changing=(): None

    def chip_of(_: object) -> Any:
        return tiles.Chip(arch, 100)

    with (
        patch.object(launch, "launcher", launcher),
        patch.object(tiles, "chip_of", chip_of),
        patch.object(exact, "chip_of", chip_of),
        patch.object(exact, "_bound", {}),
        patch.object(int8, "_bound", {}),
        patch.object(sparse, "_bound", {}),
    ):
        yield seen


def variants_for(arch: int) -> list[Any]:
    """Lists every variant that fp16 and bf16 heads of up to 128 can need on such a GPU."""
    with recording(arch) as seen:
        for (job, run, call), pick in product(_calls(arch), range(picks.CANDIDATES)):
            with patch.dict(picks.picks, {(job, -1): pick}):
                run(call)
    return sorted(seen, key=lambda variant: variant.name)


def to_compile(arch: int) -> list[Any]:
    """Lists the variants of that GPU's own archive."""
    borrowed = variants_for(cubins.BUILDS_ON[arch]) if arch in cubins.BUILDS_ON else []
    return [variant for variant in variants_for(arch) if variant not in borrowed]


def compiled(arch: int, variant: Any) -> Any:
    """Compiles one variant, which must fit the GPU."""
    cubin = pack.module("kernels.triton_kernels.compiler").compiled(variant, arch)
    if cubin.shared > SHARED_KIB[arch] * 1024:
        raise ValueError(f"{variant.name} needs {cubin.shared} bytes, more than sm{arch} has")
    return cubin


def write(path: Path, source: str, built: dict[str, Any]) -> None:
    """Writes an archive with no date in it. One stream serves all, as the variants are alike."""
    about = {name: cubin[1:] for name, cubin in built.items()}
    index = {"source": source, "compiler": COMPILER, "cubins": about}
    files = {name: cubin.code for name, cubin in built.items()}
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        for name, data in {cubins.INDEX: json.dumps(index, indent=1).encode(), **files}.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    path.parent.mkdir(exist_ok=True)
    by_instruction = {
        "id": lzma.FILTER_LZMA2,
        "preset": 7,
        "lc": 0,
        "lp": 4,
        "pb": 4,
    }  # of 16 bytes
    path.write_bytes(lzma.compress(stream.getvalue(), filters=[by_instruction]))


def verify(arch: int, count: int) -> None:
    """Exits unless the archive has just what calls need, and a sample rebuilds byte for byte."""
    archive, variants = cubins.shipped(arch), to_compile(arch)
    if archive.cubins.keys() != {variant.name for variant in variants_for(arch)}:
        sys.exit(f"sm{arch} is stale. Rebuild it: python scripts/run.py kernels")
    sampler = random.Random(f"{arch} {cubins.source_digest()}")
    for variant in sampler.sample(variants, min(count, len(variants))):
        if compiled(arch, variant) != archive.cubins[variant.name]:
            sys.exit(f"sm{arch}: {variant.name} is not what the source compiles to.")
    print(f"sm{arch}: {min(count, len(variants))} of {len(variants)} rebuilt, and the same")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archs", type=int, nargs="*", default=cubins.ARCHS)
    parser.add_argument("--verify", type=int, metavar="N", help="compare N of each, and write none")
    arguments = parser.parse_args()
    for name in [name for name in os.environ if name.startswith("TRITON_")]:
        if name != "TRITON_CACHE_DIR":  # any other could change the bytes
            del os.environ[name]
    os.environ.update(TRITON_DISABLE_LINE_INFO="1", TRITON_STORE_BINARY_ONLY="1")
    if f"triton=={importlib.import_module('triton').__version__}" != COMPILER:
        sys.exit(f"It needs {COMPILER}. Run: python scripts/run.py kernels")
    if arguments.verify is not None:
        os.environ["TRITON_ALWAYS_COMPILE"] = "1"
        for arch in arguments.archs:
            verify(arch, arguments.verify)
        return
    source = cubins.source_digest()  # first, so that an edit during the build leaves them stale
    with multiprocessing.get_context("fork").Pool() as pool:
        writing = []
        for arch in arguments.archs:
            variants = to_compile(arch)
            built = pool.map(partial(compiled, arch), variants, 1)
            by_name = {variant.name: cubin for variant, cubin in zip(variants, built, strict=True)}
            writing.append(pool.apply_async(write, (cubins.path_of(arch), source, by_name)))
            print(f"sm{arch}: {len(built)} cubins", flush=True)
        for each in writing:
            each.get()


if __name__ == "__main__":
    main()
