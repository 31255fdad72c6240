"""Nodes for Find the fastest setting: a trained model, and the kinds of node that packs have."""

import comfy.ldm.modules.attention
import comfy.utils
import torch
from torch.nn.functional import interpolate


def register(node, classes):
    @node(("DDPM_MODEL",), folder="STRING")
    def TestDdpm(folder):
        from diffusers import DDIMScheduler, UNet2DModel

        return ((UNet2DModel.from_pretrained(folder), DDIMScheduler.from_pretrained(folder)),)

    @node(("IMAGE",), model="DDPM_MODEL", seed="INT", steps="INT", across="INT", down="INT")
    def TestDdpmSampler(model, seed=0, steps=5, across=1, down=1):
        """One picture, which is a grid of samples."""
        unet, scheduler = model
        scheduler.set_timesteps(steps)
        x = torch.randn(across * down, 3, 32, 32, generator=torch.Generator().manual_seed(seed))
        bar = comfy.utils.ProgressBar(steps)
        for t in scheduler.timesteps:
            x = scheduler.step(unet(x, t).sample, t, x, use_clipped_model_output=True).prev_sample
            bar.update(1)
        grid = x.view(down, across, 3, 32, 32).permute(0, 3, 1, 4, 2)
        return (grid.reshape(1, down * 32, across * 32, 3) / 2 + 0.5,)

    @node(("IMAGE", "AUDIO"), samples="LATENT", frames="INT", width="INT", height="INT")
    def TestDecode(samples, frames=12, width=64, height=48):
        """Far quicker than a VAE. The sound is a second long."""
        latent = samples["samples"][:1].float().cpu()
        latent = latent / latent.std()
        images = torch.empty(frames, height, width, 3)
        small = interpolate(latent[:, :3], (frames, *latent.shape[3:]), mode="trilinear")[0]
        for image, frame in zip(images, small.sigmoid().unbind(1), strict=True):
            image[:] = interpolate(frame[None], (height, width), mode="bilinear")[0].movedim(0, 2)
        waveform = interpolate(latent[:, 3].reshape(1, 1, -1), 8000, mode="linear") / 8
        return images, {"waveform": waveform, "sample_rate": 8000}

    @node(("MODEL",), model="MODEL")
    def TestPatchSageAttention(model):
        """As KJNodes' does, with a kernel that the router cannot see."""

        def override(_, *args, **kwargs):
            basic = comfy.ldm.modules.attention.attention_basic
            return getattr(basic, "__wrapped__", basic)(*args, **kwargs) * 1.02

        model = model.clone()
        model.model_options["transformer_options"]["optimized_attention_override"] = override
        return (model,)

    @node(("MODEL",), sage_attention=["auto", "disabled"])
    def TestLoaderWithSage(sage_attention):
        (model,) = classes["TestWan"]().run()
        is_on = sage_attention != "disabled"
        return classes["TestPatchSageAttention"]().run(model=model) if is_on else (model,)

    @node(("MODEL",), unet_name="STRING")
    def TestUnetLoader(unet_name):
        return classes["TestWan"]().run()

    @node(("IMAGE",), model="MODEL", images="IMAGE")
    def TestDepth(model, images):
        return (images,)

    @node(("MODEL", "CONDITIONING", "LATENT"), model="MODEL", text="CONDITIONING", latent="LATENT")
    def TestTalkToVideo(model, text, latent):
        """As InfiniteTalk's, it takes a model and gives a latent, but does not sample."""
        return model, text, latent

    @node(("CONDITIONING",), text="STRING")
    def TestEncode(text):
        return classes["TestConditioning"]().run()

    @node(("IMAGE",), images="IMAGE")
    def TestPaid(images):
        raise AssertionError("the user was charged")

    @node(("IMAGE",), output=True, images="IMAGE", filename_prefix="STRING")
    def TestSaveAndHandOn(images, filename_prefix):
        raise AssertionError("a file was saved")

    @node(("MODEL",), model="MODEL", selection=["vsa", "sla", "sol-attn"])
    def TestBlockSparseAttention(model, selection):
        """As core's Model Sparse Attention, it hands back the calls that stay dense."""

        def override(dense, q, k, *args, **kwargs):
            if q.shape != k.shape:
                return dense(q, k, *args, **kwargs)
            basic = comfy.ldm.modules.attention.attention_basic
            return getattr(basic, "__wrapped__", basic)(q, k, *args, **kwargs) * 0.5

        model = model.clone()
        model.model_options["transformer_options"]["optimized_attention_override"] = override
        return (model,)

    classes["TestPaid"].API_NODE = True
    classes["TestUnknownPatch"] = type("TestUnknownPatch", (classes["TestPatchSageAttention"],), {})
