"""Real node packs with shrunk models. Only the copies are edited, and nothing is downloaded."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

from . import graphs, server, skips
from .graphs import link

KJ, SEEDVR2 = "ComfyUI-KJNodes", "ComfyUI-SeedVR2_VideoUpscaler"
WAN, QWEN = "ComfyUI-WanVideoWrapper", "ComfyUI-QwenVL"
DIT, VAE = "seedvr2_ema_3b_fp8_e4m3fn.safetensors", "ema_vae_fp16.safetensors"
VAE_CONFIG = "src/models/video_vae_v3/s8_c16_t4_inflation_sd3.yaml"
# A CPU takes tens of seconds over these convolutions in 16 bits.
CONV3D_IN_FLOAT32 = """if input.is_cpu:
            with torch.autocast("cpu", enabled=False):
                wide = [x if x is None else x.float() for x in (input, weight, bias)]
                return super()._conv_forward(*wide).to(input.dtype)
        return super()._conv_forward("""
# Each edit is (file, old, new). With no old text, the new is added at the end.
EDITS = {
    SEEDVR2: [
        ("configs_3b/main.yaml", "vid_dim: 2560", "vid_dim: 256"),
        ("configs_3b/main.yaml", "heads: 20", "heads: 2"),
        ("configs_3b/main.yaml", "num_layers: 32", "num_layers: 2"),
        ("configs_3b/main.yaml", "mm_layers: 10", "mm_layers: 1"),
        (VAE_CONFIG, "- 128\n  - 256\n  - 512\n  - 512", "- 32\n  - 32\n  - 32\n  - 64"),
        (VAE_CONFIG, "layers_per_block: 2", "layers_per_block: 1"),
        (
            "src/models/video_vae_v3/modules/causal_inflation_lib.py",
            "return super()._conv_forward(",
            CONV3D_IN_FLOAT32,
        ),
        ("src/utils/downloads.py", "", "def download_weight(**_): return True"),
        # The pack registers no node unless it sees a GPU.
        (
            "src/optimization/memory_manager.py",
            "",
            "def get_device_list(**_): return ['cuda:0', 'cpu', 'none']",
        ),
    ],
    WAN: [
        ("nodes.py", "5120 else 12", "5120 else 2"),
        ("nodes.py", "5120 else 30", "5120 else 2"),
        # It counts on what autocast does on CUDA alone.
        (
            "wanvideo/modules/model.py",
            "assert e.dtype == torch.float32 and",
            "e, e0 = e.float(), e0.float() #",
        ),
        (
            "wanvideo/modules/model.py",
            "forward(x.float())",
            "forward(x.to(getattr(self.weight, 'dtype', x.dtype)))",
        ),
    ],
    QWEN: [],
    KJ: [],
}


def _shrunk_copy(name, folder):
    source = Path.home() / ".cache/attention-router/peers" / name
    if not source.is_dir():
        pytest.skip(skips.NO_PEERS)
    copy = Path(shutil.copytree(source, folder / name, ignore=shutil.ignore_patterns(".git")))
    for file, old, new in EDITS[name]:
        text = (copy / file).read_text("utf-8")
        assert old in text
        (copy / file).write_text(text.replace(old, new) if old else f"{text}\n{new}\n", "utf-8")
    return copy


def serve(checkout, folder, **options):
    """A server with all four, and provide_flash_attn on."""
    packs = [_shrunk_copy(name, folder) for name in EDITS]
    comfy = folder / "base"
    (comfy / "user/attention-router").mkdir(parents=True)
    (comfy / "user/attention-router/settings.json").write_text('{"provide_flash_attn": true}')
    return server.Server(checkout, comfy, packs=packs, **options)


def prepare(comfy, code=""):
    code = f"from support import peers; peers.write_models()\n{code}"
    comfy.run_code(code)


def _loaded(ending):
    return next(module for name, module in sys.modules.items() if name.endswith(ending))


def _save(model, path, dtype=torch.bfloat16):
    from safetensors.torch import save_file

    path.parent.mkdir(parents=True, exist_ok=True)
    weights = {name: value.to(dtype).clone() for name, value in model.state_dict().items()}
    save_file(weights, path)


def _write_seedvr2(models):
    config = _loaded("src.common.config")
    root = Path(config.__file__).parents[2]
    main = config.load_config(str(root / "configs_3b/main.yaml"))
    vae = config.OmegaConf.merge(main.vae.model, config.load_config(str(root / VAE_CONFIG)))
    _save(config.create_object(main.dit.model), models / "SEEDVR2" / DIT)
    _save(config.create_object(vae), models / "SEEDVR2" / VAE)


def _write_wan(models):
    model = _loaded("wanvideo.modules.model").WanModel(
        dim=256, ffn_dim=256, num_heads=2, num_layers=2
    )
    torch.nn.init.normal_(model.head.head.weight, std=0.05)
    _save(model, models / "diffusion_models/small_wan.safetensors")


def _write_qwen(models):
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    folder = models / "LLM/Qwen-VL/Qwen3-VL-2B-Instruct"
    marks = [
        f"<|{x}|>" for x in ("endoftext", "vision_start", "vision_end", "image_pad", "video_pad")
    ]
    vocabulary = {token: n for n, token in enumerate([*marks, *sorted(ByteLevel.alphabet())])}
    tokenizer = transformers.Qwen2Tokenizer(vocabulary, [], additional_special_tokens=marks)
    template = "<|vision_start|><|image_pad|><|vision_end|>{{ messages[0].content[-1].text }}"
    patches = {"patch_size": 16, "merge_size": 2}
    transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(**patches),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(**patches),
        chat_template=template,
    ).save_pretrained(folder)
    small = {"hidden_size": 256, "intermediate_size": 256}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [24, 20, 20]}
    text = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    vision = {"depth": 2, "num_heads": 4, "out_hidden_size": 256, "deepstack_visual_indexes": [0]}
    config = transformers.Qwen3VLConfig(
        text_config={**small, **text, "vocab_size": len(vocabulary), "rope_parameters": rope},
        vision_config={**small, **vision},
        **{"vision_start_token_id": 1, "vision_end_token_id": 2},
        **{"image_token_id": 3, "video_token_id": 4},
    )
    transformers.Qwen3VLForConditionalGeneration(config).save_pretrained(folder)


def write_models():
    """Inside the server, with each pack's own classes."""
    models = Path(sys.modules["folder_paths"].models_dir)
    torch.manual_seed(0)
    with torch.inference_mode(False):
        for write in (_write_seedvr2, _write_wan, _write_qwen):
            write(models)


def _with_defaults(comfy, kind, **given):
    inputs = {}
    for name, (form, *options) in comfy.get(f"/object_info/{kind}")[kind]["input"][
        "required"
    ].items():
        choices = form if isinstance(form, list) else options and options[0].get("options")
        if options and "default" in options[0]:
            inputs[name] = options[0]["default"]
        elif choices:
            inputs[name] = choices[0]
    return kind, inputs | given


def _picture(side):
    code = f"result = torch.rand(1, {side}, {side}, 3, generator=torch.Generator().manual_seed(0))"
    return "TestScript", {"code": code}


def seedvr2(comfy, mode, device, side, dit=None, vae=None):
    """`dit` and `vae` are the backends of selectors on those wires."""
    graph = {
        "dit": _with_defaults(
            comfy, "SeedVR2LoadDiTModel", model=DIT, device=device, attention_mode=mode
        ),
        "vae": _with_defaults(comfy, "SeedVR2LoadVAEModel", model=VAE, device=device),
        "picture": _picture(side),
    }
    wires = {}
    for name, backend in (("dit", dit), ("vae", vae)):
        wires[name] = link(f"on_{name}" if backend else name)
        if backend:
            graph[f"on_{name}"] = graphs.select(link(name), backend)
    upscale = _with_defaults(
        comfy,
        "SeedVR2VideoUpscaler",
        image=link("picture"),
        resolution=side,
        color_correction="none",
        **wires,
    )
    return graph | {"run": upscale, "out": graphs.inspect("run")}


def wan(comfy, mode, side, backend=None, **selector):
    text = """
x = torch.randn(16, 4096, generator=torch.Generator().manual_seed(0))
x = x.to(comfy.model_management.get_torch_device())
result = {"prompt_embeds": [x], "negative_prompt_embeds": [x]}"""
    wires = {"text_embeds": link("text"), "image_embeds": link("empty")}
    wires["model"] = link("pick" if backend else "model")
    graph = {
        "model": _with_defaults(comfy, "WanVideoModelLoader", attention_mode=mode),
        "text": ("TestScript", {"code": text}),
        "empty": ("WanVideoEmptyEmbeds", {"width": side, "height": side, "num_frames": 5}),
        "run": _with_defaults(
            comfy, "WanVideoSampler", steps=2, cfg=1.0, scheduler="euler", **wires
        ),
        "out": graphs.inspect("run"),
    }
    return graph | ({"pick": graphs.select(link("model"), backend, **selector)} if backend else {})


def qwen(comfy, mode, side, backend=None):
    options = {"attention_mode": mode, "max_tokens": 64, "model_name": "Qwen3-VL-2B-Instruct"}
    image = link("pick" if backend else "picture")
    graph = {
        "picture": _picture(side),
        "run": _with_defaults(comfy, "AILab_QwenVL", image=image, **options),
        "out": graphs.inspect("run"),
    }
    return graph | ({"pick": graphs.select(link("picture"), backend)} if backend else {})


def ran(comfy, *keys):
    """These keys of each call in the report, without repeats."""
    return {tuple(call[key] for key in keys) for call in comfy.report()["calls"]}


def example(name):
    return json.loads((server.ROOT / "example_workflows" / f"{name}.json").read_text("utf-8"))
