"""A user's program, written against release fecad5f. It must run unchanged on every later one.

Usage: program.py functions | commands PACK CAPTURE | routes URL
"""

import json
import subprocess
import sys
import urllib.error
import urllib.request

BACKENDS = (
    "auto sdpa sage comfy fastest triton kitchen flash xformers cudnn cudnn_fp16 sage3 "
    "sage_fp16_cuda sage_fp16_triton sage_fp8 int8 sparse int8_pv_fp16 int8_pv_int8 int8_pv_fp8"
).split()
SETTINGS = (
    "backend precision sage_min_tokens sparse_min_tokens never_slower allow_cudnn "
    "provide_flash_attn guards capture_failures capture_max_mb"
)
KEYS = {
    "verdict": "severity summary",
    "settings": SETTINGS,
    "times": "run attention stock untimed_calls",
    "nodes": "node_id title asked seconds ran ran_sparse cached",
    "gains": "id action",
    "findings": "id severity summary fix command shell detail offers_script offers_triton_script",
    "backends": "name about state detail usable",
    "calls": "node_id node_type title batch heads kv_heads q_len kv_len head_dim dtype mask "
    "requested backend reasons count seconds decided_by device ranges pack function override "
    "lost guarded cached",
    "shares": "backend calls share",
    "sparse_layers": "node_id layer tokens error_budget share error worst_error sparse_calls "
    "dense_calls repeated_calls protected",
    "run": "prompt_id workflow_id status nodes selectors findings is_earlier dropped_calls",
    "selectors": "node_id requested severity summary why findings",
    "repairs": "node_id backend call layer reason calls",
    "vram": "summary total nodes",
    "demotions": "backend call reason by_data layers",
}
SELECTOR_INPUTS = (
    "value backend on_unsupported start_percent end_percent error_budget keep dense_percent"
).split()
NODES = {
    "AttentionBackendSelect": (SELECTOR_INPUTS, ["value"]),
    "AttentionDiagnostics": (["after"], ["report", "json"]),
    "AttentionBenchmark": (["after", "shapes"], ["report", "json"]),
    "AttentionCompare": (
        ["reference", "candidate", "reference_audio", "candidate_audio"],
        ["images", "report", "json"],
    ),
}


def read_report(report):
    assert report["format"] == 1
    assert {"lead", "small_print", "environment", "hooks", "cudnn", "ptxas"} <= report.keys()
    for key, names in KEYS.items():
        for entry in report[key] if isinstance(report[key], list) else [report[key]]:
            assert set(names.split()) <= entry.keys(), (key, entry)
    for node in report["nodes"]:
        assert all({"backend", "why", "share", "calls"} <= ran.keys() for ran in node["ran"])
    for node in report["vram"]["nodes"]:
        assert {"node_id", "node", "peak", "size"} <= node.keys()


def raises(kind, function, *args):
    try:
        function(*args)
    except kind:
        return True
    return False


def flash_attn(tokens):
    import flash_attn as flash
    import flash_attn_2_cuda
    import torch
    from flash_attn.flash_attn_interface import _flash_attn_forward, _flash_attn_varlen_forward
    from flash_attn.layers.rotary import RotaryEmbedding
    from flash_attn.ops.triton.rotary import apply_rotary

    q, k, v = tokens
    qkv, offsets = tokens.transpose(0, 1), torch.tensor([0, 12], dtype=torch.int32)
    expected, lengths = (
        flash.flash_attn_func(q[None], k[None], v[None])[0],
        (offsets, offsets, 12, 12),
    )
    for out in (
        flash.flash_attn_qkvpacked_func(qkv[None])[0],
        flash.flash_attn_kvpacked_func(q[None], qkv[None, :, 1:])[0],
        flash.flash_attn_varlen_func(q, k, v, *lengths),
        flash.flash_attn_varlen_qkvpacked_func(qkv, offsets, 12),
        flash.flash_attn_varlen_kvpacked_func(q, qkv[:, 1:], *lengths),
    ):
        torch.testing.assert_close(out, expected)
    _, sums, _ = flash.flash_attn_func(q[None], k[None], v[None], return_attn_probs=True)
    assert (
        sums.shape == (1, 2, 12) and RotaryEmbedding(16)(qkv[None].clone()).shape[1:] == qkv.shape
    )
    assert torch.equal(apply_rotary(tokens, -torch.ones(12, 8), torch.zeros(12, 8)), -tokens)
    assert callable(_flash_attn_forward) and callable(_flash_attn_varlen_forward)
    assert flash_attn_2_cuda.__name__


def functions():
    import attention_router as router
    import torch
    import torch.nn.functional as F

    native = torch._C._nn.scaled_dot_product_attention
    q, k, v = torch.randn(3, 1, 2, 8, 16)
    router.install()
    for options in ({}, {"error_budget": 0.08}, {"keep": 0.25}):
        with router.use("sparse", **options):
            assert torch.equal(F.scaled_dot_product_attention(q, k, v), native(q, k, v))
    for backend in BACKENDS:
        with router.use(backend, on_unsupported="fallback"):
            route = router.explain(q, k, v, is_causal=True)
        assert (route.backend, route.requested, route.decided_by) == ("sdpa", backend, "use()")
        assert all(isinstance(reason, str) for reason in route.reasons)
    assert torch.equal(router.attention(q, k, v, scale=0.5), native(q, k, v, scale=0.5))
    with router.use("int8", on_unsupported="error"):
        assert raises(router.UnsupportedAttention, router.attention, q, k, v)

    def by_torch(start, end):
        inputs = (x[start:end].transpose(0, 1) for x in tokens)
        return native(*inputs, is_causal=True, scale=0.5).transpose(0, 1)

    tokens, offsets = torch.randn(3, 12, 2, 16), torch.tensor([0, 3, 10], dtype=torch.int32)
    expected = torch.cat((by_torch(0, 3), by_torch(3, 10), torch.zeros(2, 2, 16)))
    lengths = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    lengths |= {"max_seqlen_q": 7, "max_seqlen_k": 7}
    out = router.attention_varlen(*tokens, **lengths, is_causal=True, scale=0.5)
    torch.testing.assert_close(out, expected)
    assert raises(ValueError, router.attention_varlen, *tokens, offsets + 1, offsets, 7, 7)

    report = router.report()
    read_report(report)
    (row,) = [call for call in report["calls"] if call["mask"] == "causal varlen"]
    assert (row["batch"], row["q_len"]) == (2, 7) and not str(report).startswith("{")

    assert report["settings"]["provide_flash_attn"]
    from flash_attn import flash_attn_varlen_func
    from flash_attn.bert_padding import pad_input, unpad_input
    from flash_attn.layers.rotary import apply_rotary_emb

    out = flash_attn_varlen_func(*tokens, **lengths, softmax_scale=0.5, causal=True)
    torch.testing.assert_close(out, expected)
    kept, indices, *_ = unpad_input(tokens, torch.ones(3, 12))
    assert torch.equal(pad_input(kept, indices, 3, 12), tokens)
    assert torch.equal(apply_rotary_emb(tokens, -torch.ones(12, 8), torch.zeros(12, 8)), -tokens)
    flash_attn(tokens)
    router.uninstall()
    assert F.scaled_dot_product_attention is native


def commands(pack, capture):
    def run(*words, status=0):
        done = subprocess.run([sys.executable, pack, *words], capture_output=True)
        assert done.returncode == status, (words, done.stdout, done.stderr)
        return done.stdout

    read_report(json.loads(run("doctor", "--json")))
    assert not run("doctor", "--language", "zh").isascii()
    assert run("doctor", "--bug-report")
    run("doctor", "--expect-sage", "some-id", status=1)  # Sage cannot run on a CPU
    (shape,) = json.loads(run("bench", "tiny-128", "--built-in", "--json"))["shapes"]
    assert {"backend", "ms", "error", "scratch_mib", "note"} <= shape["results"][0].keys()
    assert b"Captured reason: it made a NaN" in run("replay", capture)
    run("wheel", "sageattention-1.0.6-py3-none-any.whl")
    run("replay", "no-such-file", status=2)


def routes(url):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(url + path, data, {"Content-Type": "application/json"})
        with opener.open(request) as answer:
            return json.load(answer)

    read_report(ask("/attention_router/report"))
    read_report(ask("/attention_router/page")["content"])
    read_report(ask("/attention_router/offer", {"id": "try-sparse", "accept": False})["content"])
    before = ask("/attention_router/settings")
    changes = {"sparse_min_tokens": 7, "never_slower": False, "allow_cudnn": False}
    assert changes.items() <= ask("/attention_router/settings", changes).items()
    assert ask("/attention_router/settings", {n: before[n] for n in SETTINGS.split()}) == before
    assert raises(urllib.error.HTTPError, ask, "/attention_router/settings", {"guards": "maybe"})
    for node, (inputs, outputs) in NODES.items():
        info = ask(f"/object_info/{node}")[node]
        order = info["input_order"]
        assert [*order["required"], *order.get("optional", [])][: len(inputs)] == inputs
        assert info["output_name"][: len(outputs)] == outputs
    selector = ask("/object_info/AttentionBackendSelect")["AttentionBackendSelect"]
    assert selector["input"]["required"]["backend"][1]["options"][: len(BACKENDS)] == BACKENDS


if __name__ == "__main__":
    {"functions": functions, "commands": commands, "routes": routes}[sys.argv[1]](*sys.argv[2:])
