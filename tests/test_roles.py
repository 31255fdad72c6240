"""VAEs and text encoders stay exact. What runs tells them apart, and a file's name never does."""

import weakref

import pytest
import torch
from attention_router.runtime.calls.roles import TEXT_ENCODER, VAE, calling_role
from support import calls, faulty

SCRIPT = """
class {name}({base}):
    def {method}(self, run):
        return run()
model = {name}()
enter = model if "{method}" == "forward" else model.{method}
"""


def entry(name, method, base="Module", module="script"):
    names = {"__name__": module, "Module": torch.nn.Module}
    source = SCRIPT.format(name=name, base=base, method=method)
    exec(compile(source, module.replace(".", "/") + ".py", "exec"), names)  # noqa: S102
    return names["enter"]


def role():
    return calling_role(None)


@pytest.mark.parametrize(
    "module",
    ["demo", "flux_with_tiny_vae", "vae.model", "text_encoders.run", "t5", "my_autoencoder"],
)
def test_a_files_name_changes_no_route(enlist, module):
    enlist(faulty.Lossy())
    for name, method in (("Flux", "forward"), ("Flux", "decode"), ("WanVAE", "decode")):
        entry(name, method, module=module)(lambda: calls.run(calls.make()))
    assert calls.counts() == {"sage": 2, "sdpa": 1}


@pytest.mark.parametrize(
    ("made", "expected"),
    [
        (("TinyVAE", "forward"), VAE),
        (("WanVideoVAE", "tiled_decode"), VAE),
        (("VideoAutoencoderKL", "slicing_encode"), VAE),
        (("VAE", "decode", "", "comfy.sd"), VAE),
        (("CLIP", "encode_from_tokens", "", "comfy.sd"), TEXT_ENCODER),
        (("CLIP", "generate", "", "comfy.sd"), TEXT_ENCODER),
        (("T5Encoder", "forward"), TEXT_ENCODER),
        (("FluxVAEPipeline", "forward"), ""),
        (("FluxWithTinyVAE", "generate"), ""),
        (("FluxWithTinyVAE", "__call__", ""), ""),
        (("KandinskyS2VTransformerTextEncoderBlock", "forward"), ""),
    ],
    ids=str,
)
def test_a_class_is_known_by_its_name_and_how_it_is_entered(made, expected):
    assert entry(*made)(role) == expected


def test_a_model_that_holds_a_vae_is_none():
    model = entry("FluxWithTinyVAE", "forward")
    model.vae = entry("TinyVAE", "forward")
    assert (model(role), model(lambda: model.vae(role))) == ("", VAE)


def test_a_subclass_and_a_compiled_module_are_known():
    vae = type("Mine", (type(entry("TinyVAE", "forward")),), {})()
    assert vae(role) == torch.compile(vae, backend="eager")(torch.compiler.disable(role)) == VAE


def test_the_nodes_type_counts_and_a_selector_outranks_the_role(enlist, public):
    enlist(faulty.Lossy())
    calls.router().running.node_type = "VAEDecodeTiled"
    calls.run(calls.make())
    assert calls.counts() == {"sdpa": 1}
    with public.use("sage"):
        calls.run(calls.make())
    assert calls.counts() == {"sdpa": 1, "sage": 1}


def test_asking_keeps_no_tensor_of_a_decode_alive():
    class SomeVAE:
        def decode(self):
            tile = torch.ones(1)
            alive, found = weakref.ref(tile), role()
            del tile
            return found, alive()

    assert SomeVAE().decode() == (VAE, None)


def test_diffusers_vae_stays_exact_however_it_is_entered(enlist):
    diffusers = pytest.importorskip("diffusers")
    enlist(faulty.Lossy())
    vae = diffusers.AutoencoderKL(block_out_channels=(64,)).half().requires_grad_(False)
    latent = vae.encode(torch.ones(1, 3, 8, 8).half()).latent_dist.mode()
    vae.decode(latent), vae.decoder(latent)
    assert calls.counts() == {"sdpa": 3}
    vae.decoder.mid_block.attentions[0](torch.ones(1, 64, 8, 8).half())  # a UNet's has this class
    assert calls.counts() == {"sdpa": 3, "sage": 1}


@pytest.mark.parametrize("family", ["T5", "UMT5"])
def test_transformers_text_encoders_are_known(family):
    transformers, seen = pytest.importorskip("transformers"), []
    sizes = {"vocab_size": 8, "d_model": 8, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    config = getattr(transformers, f"{family}Config")(**sizes)
    model = getattr(transformers, f"{family}EncoderModel")(config)
    model.encoder.block[0].register_forward_hook(lambda *_: seen.append(role()))
    model(ids := torch.ones(1, 4, dtype=torch.int64)), model.encoder(ids)
    assert seen == [TEXT_ENCODER] * 2
