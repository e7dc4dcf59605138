"""Tiny diffusers pipelines, built on the spot and saved to a folder."""

import string

import torch
import transformers

import steadybench.engines.pytorch.bnb_internals  # noqa: F401  (diffusers would import bitsandbytes unguarded)

import diffusers  # isort: skip

PROMPT_TOKENS = 16
_BLOCKS = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}


def save_text_to_image(folder, class_name="StableDiffusionPipeline", scheduler="DDIMScheduler"):
    """Its images are 16 pixels wide, and each letter of a prompt is a token."""
    torch.manual_seed(0)
    letters = [f"{letter}{end}" for letter in string.ascii_lowercase + "," for end in ("", "</w>")]
    vocabulary = {token: index for index, token in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": 64, "max_position_embeddings": PROMPT_TOKENS, "bos_token_id": 0, "eos_token_id": 1}
    getattr(diffusers, class_name)(
        unet=diffusers.UNet2DConditionModel(
            sample_size=8,
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            cross_attention_dim=32,
            attention_head_dim=2,
            **_BLOCKS,
        ),
        vae=diffusers.AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2, **_BLOCKS
        ),
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes, **tokens)),
        tokenizer=transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=PROMPT_TOKENS),
        scheduler=getattr(diffusers, scheduler)(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder)
    return folder


def save_unconditional(folder):
    torch.manual_seed(0)
    kinds = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
    unet = diffusers.UNet2DModel(sample_size=8, **kinds, **_BLOCKS)
    diffusers.DDPMPipeline(unet=unet, scheduler=diffusers.DDPMScheduler()).save_pretrained(folder)
    return folder
