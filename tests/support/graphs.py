"""Workflows for the host tests and the benchmarks."""

import itertools
import textwrap

_seeds = itertools.count(1000)


def link(node, slot=0):
    return [node, slot]


def select(source, backend, on_unsupported="fallback", **more):
    inputs = {"value": source, "backend": backend, "on_unsupported": on_unsupported, **more}
    return "AttentionBackendSelect", inputs


def sampler(model="model", seed=None, steps=2, latent="latent"):
    return "KSampler", {
        "model": link(model),
        "positive": link("text"),
        "negative": link("text"),
        "latent_image": link(latent),
        "seed": next(_seeds) if seed is None else seed,
        "steps": steps,
        "cfg": 1.0,
        "sampler_name": "euler",
        "scheduler": "simple",
        "denoise": 1.0,
    }


def advanced(steps, first, last, latent):
    inputs = sampler("pick", steps=steps, latent=latent)[1]
    inputs |= {"noise_seed": inputs.pop("seed"), "start_at_step": first, "end_at_step": last}
    inputs["add_noise"] = "disable" if first else "enable"
    del inputs["denoise"]
    return "KSamplerAdvanced", inputs | {"return_with_leftover_noise": "enable"}


def inspect(source):
    return "TestInspect", {"value": link(source)}


def diagnostics(source):
    return "AttentionDiagnostics", {"after": link(source)}


def wan(width=64, height=64, frames=5, model=None, **nodes):
    """Two layers, each with self- and cross-attention: four calls a step."""
    return {
        "model": ("TestWan", model or {}),
        "text": ("TestConditioning", {}),
        "latent": (
            "EmptyHunyuanLatentVideo",
            {"width": width, "height": height, "length": frames, "batch_size": 1},
        ),
        "sampler": sampler(),
        "out": inspect("sampler"),
        **nodes,
    }


def text_generate(clip="clip", tokens=6, **nodes):
    inputs = {
        "clip": link(clip),
        "prompt": f"prompt {next(_seeds)}",
        "max_length": tokens,
        "sampling_mode": "off",
    }
    return {
        "clip": ("TestQwen", {}),
        "generate": ("TextGenerate", inputs),
        "out": inspect("generate"),
        **nodes,
    }


def with_decoding_shortcuts(graph):
    """Its output is then the calls on the row of each shortcut that one token's calls have."""
    code = """
    from support import calls
    result = [row.count for row, _ in calls.router().shortcuts.values() if row.most[1] == 1]
    """
    return graph | {"code": script(code, value=link("generate")), "out": inspect("code")}


def script(code, **inputs):
    """Runs Python inside a node. It sees `value`, and may set `result`."""
    return "TestScript", {"code": f"{textwrap.dedent(code)}\n# {next(_seeds)}", **inputs}
