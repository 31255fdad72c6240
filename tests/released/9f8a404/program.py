"""A user's program, written against release 9f8a404. It must run unchanged on every later one.

Usage: program.py functions | commands PACK CAPTURE | routes URL
"""

import json
import subprocess
import sys
import urllib.request

BACKENDS = (
    "auto sdpa sage comfy fastest triton kitchen flash xformers cudnn cudnn_fp16 sage3 "
    "sage_fp16_cuda sage_fp16_triton sage_fp8"
).split()
SETTINGS = "backend precision sage_min_tokens guards capture_failures capture_max_mb"
KEYS = {
    "verdict": "severity summary",
    "environment": "attention_router comfyui python executable platform shell gpus driver "
    "driver_cuda torch torch_cuda torch_kernels torch_flash cudnn triton comfy_kitchen "
    "triton_stages wheels toolkits nvcc cuda_home cuda_path build_obstacles",
    "settings": SETTINGS,
    "findings": "id severity summary fix command detail",
    "backends": "name state detail usable",
    "calls": "node_id node_type batch heads kv_heads q_len kv_len head_dim dtype mask requested "
    "backend reasons count decided_by device ranges",
    "shares": "backend calls share",
    "run": "prompt_id is_earlier dropped_calls",
    "hooks": "name state detail",
    "cudnn": "enabled priority_list",
    "ptxas": "program variables archs path source version rejected",
    "demotions": "backend call reason by_data",
}
NODES = {
    "AttentionBackendSelect": (
        ["value", "backend", "on_unsupported", "start_percent", "end_percent"],
        ["value"],
    ),
    "AttentionDiagnostics": (["after"], ["report", "json"]),
    "AttentionBenchmark": (["after", "shapes"], ["report", "json"]),
}


def read_report(report):
    assert report["format"] == 1
    for key, names in KEYS.items():
        for entry in report[key] if isinstance(report[key], list) else [report[key]]:
            assert set(names.split()) <= entry.keys(), (key, entry)


def functions():
    import attention_router as router
    import torch
    import torch.nn.functional as F

    native = torch._C._nn.scaled_dot_product_attention
    q, k, v = torch.randn(3, 1, 2, 8, 16)
    named = {"query": q, "key": k, "value": v, "attn_mask": None, "dropout_p": 0.0}
    named |= {"is_causal": True, "scale": 0.5, "enable_gqa": False}
    expected = native(q, k, v, is_causal=True, scale=0.5)
    assert isinstance(router.__version__, str)
    assert torch.equal(router.attention(**named), expected)
    router.install()
    assert torch.equal(
        F.scaled_dot_product_attention(q, k, v, None, 0.0, True, scale=0.5), expected
    )
    for backend in BACKENDS:
        with router.use(backend, on_unsupported="fallback"):
            route = router.explain(**named)
        assert (route.backend, route.requested, route.decided_by) == ("sdpa", backend, "use()")
        assert all(isinstance(reason, str) for reason in route.reasons)
    try:
        with router.use("sage", "error"):
            router.attention(q, k, v)
    except router.UnsupportedAttention as error:
        assert isinstance(error, RuntimeError)
    else:
        raise AssertionError("Sage cannot run on a CPU")
    report = router.report()
    read_report(report)
    assert [(call["mask"], call["count"]) for call in report["calls"]] == [("causal", 2)]
    router.uninstall()
    assert F.scaled_dot_product_attention is native


def commands(pack, capture):
    def run(*words, status=0):
        done = subprocess.run([sys.executable, pack, *words], capture_output=True, text=True)
        assert done.returncode == status, (words, done.stdout, done.stderr)
        return done.stdout

    run("--version")
    run("check")
    read_report(json.loads(run("doctor", "--json", "--full")))
    (shape,) = json.loads(run("bench", "tiny-128", "--built-in", "--json"))["shapes"]
    assert shape["name"] == "tiny-128" and shape["call"]
    assert {"backend", "ms", "error", "scratch_mib", "note"} <= shape["results"][0].keys()
    assert "Captured reason: it made a NaN" in run("replay", capture)
    run("wheel", "sageattention-1.0.6-py3-none-any.whl")
    run("wheel", "sageattention-2.2.0+cu118torch2.1.0-cp38-cp38-win32.whl", status=1)
    run("bench", "no-such-shape", status=2)


def routes(url):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(url + path, data, {"Content-Type": "application/json"})
        with opener.open(request) as answer:
            return json.load(answer)

    read_report(ask("/attention_router/report"))
    for name, body in (("page", None), ("self_test", {}), ("clear_demotions", {})):
        page = ask(f"/attention_router/{name}", body)
        read_report(page["content"])
        assert page["bug_report"]
    before = ask("/attention_router/settings")
    assert ask("/attention_router/settings", {"sage_min_tokens": 7})["sage_min_tokens"] == 7
    assert ask("/attention_router/settings", {n: before[n] for n in SETTINGS.split()}) == before
    for node, (inputs, outputs) in NODES.items():
        info = ask(f"/object_info/{node}")[node]
        order = info["input_order"]
        assert [*order["required"], *order.get("optional", [])][: len(inputs)] == inputs
        assert info["output_name"][: len(outputs)] == outputs
    selector = ask("/object_info/AttentionBackendSelect")["AttentionBackendSelect"]
    assert selector["input"]["required"]["backend"][1]["options"][: len(BACKENDS)] == BACKENDS


if __name__ == "__main__":
    {"functions": functions, "commands": commands, "routes": routes}[sys.argv[1]](*sys.argv[2:])
