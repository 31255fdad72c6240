"""Small helpers for making calls and reading what happened."""

import torch

from . import pack

samples, reference = pack.module("runtime.calls.samples"), pack.module("runtime.calls.reference")
ledger, findings = pack.module("runtime.routing.ledger"), pack.module("runtime.system.findings")
NATIVE = torch._C._nn.scaled_dot_product_attention


def make(q_len=64, kv_len=None, head_dim=64, dtype="float16", device="cpu", seed=0, **sizes):
    heads = sizes.get("heads", 2)
    shape = samples.Shape(
        "",
        sizes.get("batch", 1),
        heads,
        sizes.get("kv_heads", heads),
        q_len,
        kv_len or q_len,
        head_dim,
        dtype,
        sizes.get("mask"),
    )
    return samples.random_call(shape, device, seed)


def run(call, function=None):
    function = function or torch.nn.functional.scaled_dot_product_attention
    return function(*call[:6], scale=call.scale, **({"enable_gqa": True} if call.gqa else {}))


def error(out, call, rows=256):
    return reference.error_against_float64(out, call, rows)


def rows():
    return [row.as_dict() for row in ledger.current().rows()]


def counts():
    totals = {}
    for row in rows():
        totals[row["backend"]] = totals.get(row["backend"], 0) + row["count"]
    return totals


def notes(prefix=""):
    return [finding for finding in findings.noted() if finding.id.startswith(prefix)]
