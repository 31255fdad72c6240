"""Small helpers for making calls and reading what happened."""

import torch

from . import pack

samples, reference = pack.module("runtime.calls.samples"), pack.module("runtime.calls.reference")
api, Bias = pack.module("runtime.api"), pack.module("kernels.call").Bias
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


def like_video(tokens, topics=8, noise=0.5, **more):
    """Tokens attend to their own topic, and the topics are shuffled, so order tells nothing."""
    call, generator = make(tokens, **more), torch.Generator().manual_seed(1)
    centres = torch.randn(topics, 64, generator=generator).to(call.q)
    for x in call.q, call.k:
        x.mul_(noise).add_(centres[torch.randint(topics, [tokens], generator=generator)])
    return call


def sparse_runs_on(name):
    """Otherwise a timing chooses between its two kernels."""
    router().kernels.pop({"sparse": "sparse_kitchen", "sparse_kitchen": "sparse"}[name], None)


def with_bias(call, tensor):
    return call.replace(mask=Bias(tensor))


def run(call, function=None):
    function = function or torch.nn.functional.scaled_dot_product_attention
    options = {"scale": call.scale, **({"enable_gqa": True} if call.gqa else {})}
    return function(*call.qkv, call.mask.tensor, call.dropout_p, call.mask.causal, **options)


def exact(call):
    return run(call, NATIVE)


def error(out, call, rows=256):
    return reference.error_against_float64(out, call, rows)


def router():
    return api.current().router


def signature(call):
    return router().hardware.signature_of(call)


def configure(**changes):
    router().settings_file.save(changes)
    router().apply_settings()


def next_prompt():
    router().begin_prompt("another")


def rows():
    return [row.as_dict() for row in router().ledger.current.rows()]


def counts():
    totals = {}
    for row in rows():
        totals[row["backend"]] = totals.get(row["backend"], 0) + row["count"]
    return totals


def demotions():
    return router().health.demotions()


def notes(prefix=""):
    return [finding for finding in router().findings.listed() if finding.id.startswith(prefix)]


def live_report():
    """The report without the examination of the toolchain, which takes seconds."""
    return api.current().reporter.live_part(
        wait_for_gpu=True, prompt_id=router().ledger.latest().prompt_id
    )
