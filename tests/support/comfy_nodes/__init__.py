"""Test-only nodes: ComfyUI's own model classes with random weights, and ways to look inside."""

import hashlib
import itertools
import runpy
import time
from pathlib import Path
from types import SimpleNamespace

import comfy.ldm.flux.model
import comfy.ldm.wan.model
import comfy.ldm.wan.vae
import comfy.model_management
import comfy.ops
import comfy.sd
import torch
from comfy_execution.graph_utils import GraphBuilder

from . import for_gate, for_loops, for_trials

NODE_CLASS_MAPPINGS = {x.__name__: x for x in (for_loops.TestStartLoop, for_loops.TestEndLoop)}
STEP_TIMES = []
SCRIPT_NUMBERS = itertools.count()


class AnyType(str):
    def __ne__(self, other):
        return False


ANY = AnyType("*")


def node(returns, output=False, **inputs):
    def register(function):
        attributes = {
            "INPUT_TYPES": classmethod(
                lambda cls: {
                    "required": {},
                    "optional": {name: (kind, {}) for name, kind in inputs.items()},
                }
            ),
            "RETURN_TYPES": returns,
            "OUTPUT_NODE": output,
            "FUNCTION": "run",
            "CATEGORY": "tests",
            "run": lambda self, **given: function(**given),
        }
        NODE_CLASS_MAPPINGS[function.__name__] = type(function.__name__, (), attributes)

    return register


def random_weights(model, dtype):
    """Windows onto shared noise, so that a large model is not held twice while it loads."""
    device, shapes = comfy.model_management.get_torch_device(), model.state_dict()
    generator, noise, weights = torch.Generator(device).manual_seed(0), {}, {}
    for index, (name, like) in enumerate(shapes.items()):
        if name.endswith(("gamma", "scale")) or (like.ndim == 1 and name.endswith("weight")):
            weights[name] = torch.ones(like.shape, device=device, dtype=dtype)
            continue
        if like.shape not in noise:
            size = like.numel() + 8 * len(shapes)
            values = torch.randn(size, generator=generator, device=device, dtype=dtype)
            noise[like.shape] = values * (like[0].numel() ** -0.5 if like.ndim > 1 else 0.02)
        weights[name] = noise[like.shape][8 * index :][: like.numel()].view(like.shape)
    return weights


def timed_model(weights, dtype):
    """Notes when each step ends, for TestInspect."""
    if getattr(
        getattr(comfy, "memory_management", None), "aimdo_enabled", False
    ):  # it keeps the tensors that it is given
        weights = {name: tensor.cpu().clone() for name, tensor in weights.items()}
    model = comfy.sd.load_diffusion_model_state_dict(weights, {"dtype": dtype})
    model.set_model_compute_dtype(dtype)

    def step_done(arguments):
        if arguments["denoised"].is_cuda:
            torch.cuda.synchronize()
        STEP_TIMES.append(time.perf_counter())
        return arguments["denoised"]

    model.set_model_sampler_post_cfg_function(step_done)
    return model


@node(("MODEL",), dim="INT", ffn="INT", layers="INT", dtype="STRING", dead_channel="BOOLEAN")
def TestWan(dim=256, ffn=256, layers=2, dtype="bfloat16", dead_channel=False):
    sizes = {"dim": dim, "ffn_dim": ffn, "num_heads": dim // 128, "num_layers": layers}
    # Under dynamic VRAM, ComfyUI's own layers have no weights until they are loaded.
    shell = comfy.ldm.wan.model.WanModel(**sizes, device="meta", operations=torch.nn)
    weights = random_weights(shell, getattr(torch, dtype))
    if dead_channel:
        for part in ("weight", "bias"):
            name = f"blocks.{layers - 1}.self_attn.v.{part}"
            weights[name] = weights[name].clone()
            weights[name][3] = 0
    return (timed_model(weights, getattr(torch, dtype)),)


@node(("MODEL",), hidden="INT", double="INT", single="INT")
def TestFlux(hidden=3072, double=19, single=38):
    shell = comfy.ldm.flux.model.Flux(
        device="meta",
        operations=torch.nn,
        **{"in_channels": 16, "out_channels": 16, "vec_in_dim": 768, "context_in_dim": 4096},
        **{"hidden_size": hidden, "mlp_ratio": 4.0, "num_heads": hidden // 128, "depth": double},
        **{"depth_single_blocks": single, "axes_dim": [16, 56, 56], "theta": 10000},
        **{"patch_size": 2, "qkv_bias": True, "guidance_embed": False, "txt_ids_dims": []},
    )
    return (timed_model(random_weights(shell, torch.bfloat16), torch.bfloat16),)


@node(("MODEL",), hidden="INT", heads="INT", ffn="INT", layers="INT")
def TestH3(hidden=5376, heads=56, ffn=14336, layers=50):
    from comfy.ldm.minimax.model import MiniMaxH3Model

    sizes = {"num_attention_heads": heads, "ffn_hidden_size": ffn, "time_embed_dim": hidden // 2}
    shell = MiniMaxH3Model(hidden, layers, 1, **sizes, device="meta", operations=torch.nn)
    return (timed_model(random_weights(shell, torch.bfloat16), torch.bfloat16),)


@node(("CONDITIONING",), tokens="INT", channels="INT")
def TestConditioning(tokens=16, channels=0):  # 0 is what a new widget holds
    text = torch.randn(1, tokens, channels or 4096, generator=torch.Generator().manual_seed(1))
    return ([[text, {"pooled_output": text[:, 0, :768]}]],)


@node(("VAE",))
def TestVae():
    shell = comfy.ldm.wan.vae.WanVAE(dim=96, z_dim=16, temperal_downsample=[False, True, True])
    return (comfy.sd.VAE(sd=random_weights(shell, torch.float32)),)


class ByteTokenizer:
    """The checkouts may lack Qwen's vocabulary."""

    def __init__(self, **_):
        pass

    def tokenize_with_weights(self, text, *_, image=None, **__):
        picture = (
            [] if image is None else [{"type": "image", "data": image, "original_type": "image"}]
        )
        return {"qwen3vl_4b": [[(token, 1.0) for token in (*picture, *text.encode())]]}

    def decode(self, tokens, **_):
        return " ".join(map(str, tokens))


@node(("CLIP",))
def TestQwen():
    from comfy.text_encoders import qwen3vl

    small = {
        "vocab_size": 512,
        "hidden_size": 256,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
    }
    qwen3vl.QWEN3VL_CONFIGS["qwen3vl_4b"] = lambda: qwen3vl.Qwen3VL_4BConfig(**small)
    qwen3vl.QWEN3VL_VISION["qwen3vl_4b"].update(
        intermediate_size=256, depth=2, deepstack_visual_indexes=[0]
    )
    target = SimpleNamespace(
        params={}, clip=qwen3vl.te(model_type="qwen3vl_4b"), tokenizer=ByteTokenizer
    )
    clip = comfy.sd.CLIP(target)
    clip.cond_stage_model.load_state_dict(random_weights(clip.cond_stage_model, torch.float32))
    (model,) = [m for m in clip.cond_stage_model.modules() if type(m).__name__ == "Llama2_"]
    model.norm.register_forward_hook(lambda *_: STEP_TIMES.append(time.perf_counter()))
    return (clip,)


@node((), output=True, value=ANY)
def TestInspect(value):
    seen = {"step_seconds": [b - a for a, b in itertools.pairwise(STEP_TIMES)]}
    STEP_TIMES.clear()
    value = value.get("samples", value) if isinstance(value, dict) else value
    if isinstance(value, torch.Tensor):
        values = value.float().cpu().contiguous()
        seen["digest"] = hashlib.sha256(values.numpy().tobytes()).hexdigest()
        seen["finite"] = bool(values.isfinite().all())
        seen["sample"] = values.flatten()[:512].nan_to_num().tolist()
    else:
        seen["value"] = value
    return {"ui": {"seen": [seen]}}


@node((ANY,), code="STRING", value=ANY)
def TestScript(code, value=None):
    # In this pack's folder, so that the router takes the code for the pack's own.
    file = Path(__file__).with_name(f"script_{next(SCRIPT_NUMBERS)}.py")
    file.write_text(code, "utf-8")
    names = {"torch": torch, "F": torch.nn.functional, "comfy": comfy, "value": value}
    return (runpy.run_path(str(file), names).get("result"),)


@node(("LATENT",), latent="LATENT")
def TestEveryWayIn(latent):
    """Attends as ComfyUI's VAEs and text encoders do, and as its models with containers."""
    from comfy.ldm.modules import attention
    from comfy.ldm.modules.diffusionmodules import model

    x = latent["samples"][:, :, 0]
    x = model.normal_attention(x, x, x) + model.pytorch_attention(x, x, x)
    x = x.flatten(2)
    mask = x[0, :, :1].expand(-1, x.shape[1]).T
    for_text = attention.optimized_attention_for_device(x.device, small_input=True)
    x = for_text(x, x, x, 2, mask=mask)
    x = attention.optimized_attention_masked(x, x, x, 2, mask)
    held = [attention.AttentionTensorContainer(x) for _ in "qkv"]
    return ({"samples": attention.optimized_attention(*held, 2)},)


@node(("SEEDVR2_DIT",))
def TestDitSettings():
    return ({"model": "a plain dict, as the SeedVR2 pack passes"},)


@node((ANY,), text="STRING")
def TestText(text):
    return (text,)


@node((ANY,), code="STRING", value=ANY)
def TestExpand(code, value=None):
    graph = GraphBuilder()
    return {"result": (graph.node("TestScript", code=code).out(0),), "expand": graph.finalize()}


@node(("MODEL",), model="MODEL", backend="STRING")
def TestExpandToSelector(model, backend):
    graph = GraphBuilder()
    options = {"value": model, "backend": backend, "on_unsupported": "fallback"}
    selector = graph.node("AttentionBackendSelect", **options)
    return {"result": (selector.out(0),), "expand": graph.finalize()}


@node((ANY,), words="STRING")
def TestList(words):
    return (words.split(),)


for_trials.register(node, NODE_CLASS_MAPPINGS)
for_gate.register(node, NODE_CLASS_MAPPINGS)
NODE_CLASS_MAPPINGS["TestList"].OUTPUT_IS_LIST = (True,)
