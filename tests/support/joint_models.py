"""ComfyUI's own models with joint attention, made tiny. It runs inside the server."""

import comfy.ldm.flux.model
import comfy.ldm.hunyuan_video.model
import comfy.ldm.qwen_image.model
import comfy.ldm.wan.model
import comfy.ops
import torch

from . import calls, described, faulty, pack

TEXT, WIDTH = 7, 128
OPS = {"dtype": torch.bfloat16, "operations": comfy.ops.manual_cast}
BLOCKS = {"hidden_size": WIDTH, "num_heads": 1, "depth": 1, "depth_single_blocks": 1}
BLOCKS |= {"mlp_ratio": 1.0, "axes_dim": [16, 56, 56], "theta": 256, "qkv_bias": True}
BLOCKS |= {"in_channels": 4, "out_channels": 4, "vec_in_dim": 8, "context_in_dim": 32}
BLOCKS |= {"guidance_embed": False}


class Spy(faulty.Timed):
    """In the place of `sparse`."""

    def __init__(self):
        super().__init__("sparse", quality="sparse")
        self.seen = []

    def run(self, call):
        context = call.context
        self.seen.append([call.k.shape[2], context.query_spans, context.key_spans])
        return super().run(call)


def start():
    kernels = [Spy(), faulty.Timed("int8", values="fp16"), faulty.Timed("sage")]
    described.trust(described.start(kernels), kernels)
    calls.configure(sparse_min_tokens=0, sage_min_tokens=0, never_slower=False)


def noise(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


def _fitting(params, **values):
    """Each release of ComfyUI has other fields."""
    fields = params.__dataclass_fields__
    return {name: value for name, value in (BLOCKS | values).items() if name in fields}


def flux():
    module = comfy.ldm.flux.model
    model = module.Flux(**OPS, **_fitting(module.FluxParams, patch_size=2, txt_ids_dims=[]))
    return model, noise(1, 4, 8, 10), {}


def hunyuan():
    module = comfy.ldm.hunyuan_video.model
    unused = dict.fromkeys(("meanflow", "meanflow_sum", "use_cond_type_embedding", "vision_in_dim"))
    sizes = _fitting(module.HunyuanVideoParams, patch_size=[1, 2, 2], byt5=True, **unused)
    return module.HunyuanVideo(**OPS, **sizes), noise(1, 4, 2, 4, 10), {"y": noise(1, 8)}


def qwen():
    sizes = {"num_layers": 2, "num_attention_heads": 1, "joint_attention_dim": 32}
    model = comfy.ldm.qwen_image.model.QwenImageTransformer2DModel(**OPS, **sizes)
    return model, noise(1, 16, 1, 8, 10), {}


class QwenImage21Transformer2DModel(torch.nn.Module):
    """Makes the calls of that model, which came after 0.33: each image attends to all before."""

    __module__ = "comfy.ldm.qwen_image21.model"

    def forward(self, x, timestep, context, ref_latents=None, image_slots=None):
        images, length = [*(ref_latents or []), x], 0
        for image, text in zip(images, [*(image_slots or []), *[TEXT] * len(images)], strict=False):
            length += (tokens := image.shape[2] * image.shape[3])
            keys = noise(1, text + length, WIDTH)
            comfy.ldm.modules.attention.optimized_attention(keys[:, -tokens:], keys, keys, 1)


def qwen_21():
    return QwenImage21Transformer2DModel(), noise(1, 64, 4, 5), {}


def wan():
    """It reads its text by cross-attention."""
    sizes = {"dim": WIDTH, "ffn_dim": 8, "num_heads": 1, "num_layers": 1, "text_dim": 32}
    return comfy.ldm.wan.model.WanModel(**OPS, **sizes), noise(1, 16, 1, 8, 10), {}


def unknown():
    class Unknown(torch.nn.Module):
        def forward(self, x, timestep, context):
            tokens = noise(1, TEXT + 20, WIDTH)
            comfy.ldm.modules.attention.optimized_attention(tokens, tokens, tokens, 1)

    return Unknown(), None, {}


def h3():
    from comfy.ldm.minimax import model as module

    sizes = {"hidden_size": WIDTH, "num_layers": 2, "token_refiner_num_layers": 1, "text_dim": 32}
    sizes |= {"num_attention_heads": 1, "ffn_hidden_size": 64, "time_embed_hidden_size": 32}
    model = module.MiniMaxH3Model(**OPS, **sizes, time_embed_dim=32)
    references = [{"kind": "image", "latent_h": 4, "latent_w": 4}]
    payload = {"refs": references, "cond_video_latents": [noise(1, 24, 1, 4, 4)]}
    payload["layout"] = module.PackedLayout(TEXT, 2, 4, 10, 3, refs=references)
    return model, [noise(1, 24, 2, 4, 10), noise(1, 32, 2, 3)], {"minimax_payload": payload}


def spans(made, compiled=False, **inputs):
    """What `sparse` saw in each call longer than the text. Every picture has 20 tokens."""
    model, x, more = made
    for tensor in model.requires_grad_(False).state_dict().values():
        tensor.normal_(std=0.05)
    seen = calls.router().kernels["sparse"].seen
    seen.clear()
    model = torch.compile(model, backend="eager") if compiled else model
    with pack.load().use("sparse", keep=0.5):
        model(x, torch.ones(1), context=noise(1, TEXT, 32), **more | inputs)
    assert all(keys == () for length, _, keys in seen if length <= TEXT)
    return [[queries, keys] for length, queries, keys in seen if length > TEXT]


def stop():
    """Other tests share the server."""
    calls.router().settings_file.path.unlink()
    described.api.start_over(described.Router()).hooks.install()
