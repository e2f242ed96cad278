"""Tiny denoisers of diffusers, and what they give alone and in a pipeline."""

_HEADS = {"num_layers": 1, "attention_head_dim": 32, "num_attention_heads": 2}
MODELS = {
    "FluxTransformer2DModel": _HEADS
    | {"in_channels": 4, "num_single_layers": 1, "joint_attention_dim": 64}
    | {"pooled_projection_dim": 64, "axes_dims_rope": (8, 12, 12)},
    "WanTransformer3DModel": _HEADS
    | {"in_channels": 4, "out_channels": 4, "text_dim": 64, "freq_dim": 32, "ffn_dim": 128},
    "QwenImageTransformer2DModel": _HEADS
    | {"in_channels": 4, "out_channels": 1, "joint_attention_dim": 64}
    | {"axes_dims_rope": (8, 12, 12)},
}
FLUX, WAN, QWEN = MODELS


def output(model):
    import torch

    torch.manual_seed(1)
    inputs = {"hidden_states": torch.randn(1, 16, 4), "timestep": torch.tensor([0.5])}
    inputs["encoder_hidden_states"], more = torch.randn(1, 8, 64), {}
    if type(model).__name__ == FLUX:
        inputs |= {"img_ids": torch.zeros(16, 3), "txt_ids": torch.zeros(8, 3)}
        inputs["pooled_projections"] = torch.randn(1, 64)
    elif "Wan" in type(model).__name__:
        inputs["hidden_states"] = torch.randn(1, 4, 1, 8, 8)
    else:
        more["img_shapes"] = [(1, 4, 4)]
    inputs = {name: value.to(model.device, model.dtype) for name, value in inputs.items()}
    with torch.no_grad():
        return model(**inputs, **more).sample.float().cpu()


def latents(model, before=lambda pipeline: None, **more):
    """Two steps of its own pipeline, from a prompt that is already encoded.

    `before` is called with the pipeline.
    """
    import diffusers
    import torch

    torch.manual_seed(2)
    kind = type(model).__name__
    parts = dict.fromkeys(("vae", "text_encoder", "tokenizer")) | {"transformer": model}
    inputs, options = {"prompt_embeds": torch.randn(1, 8, 64)}, {"guidance_scale": 1.0}
    if kind == FLUX:
        parts |= dict.fromkeys(("text_encoder_2", "tokenizer_2"))
        inputs["pooled_prompt_embeds"] = torch.randn(1, 64)
    elif kind == WAN:
        options["num_frames"] = 1
    else:
        inputs["prompt_embeds_mask"], options = torch.ones(1, 8), {"true_cfg_scale": 1.0}
    pipeline = getattr(diffusers, kind.partition("Transformer")[0] + "Pipeline")(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(), **parts
    )
    before(pipeline)
    options |= {name: value.to(model.device) for name, value in inputs.items()}
    options |= {"height": 32, "width": 32, "num_inference_steps": 2, "output_type": "latent"}
    return pipeline(generator=torch.manual_seed(0), return_dict=False, **options | more)[0].cpu()


def assert_same_state(found, expected):
    found, expected = found.state_dict(), expected.state_dict()
    assert found.keys() == expected.keys()
    assert all(value.cpu().equal(expected[key].cpu()) for key, value in found.items())
