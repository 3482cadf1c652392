"""Random models that llama.cpp runs, each as its tensors and its metadata."""

import numpy as np

from support import gaussian

TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
WIDTH, EXPERTS = 256, 4


def _random(shapes, size=0.02):
    """Norms are near 1, and matrices near a trained model's size."""
    return {
        name: gaussian(*shape, seed=at) * np.float32(size) + ("norm" in name or ".ln" in name)
        for at, (name, shape) in enumerate(shapes.items())
    }


def _language_model(architecture, layer, settings, is_tied=False):
    shapes = {"token_embd": (len(TOKENS), WIDTH), "output_norm": (WIDTH,)}
    shapes |= {} if is_tied else {"output": shapes["token_embd"]}
    shapes |= {f"blk.0.{name}": shape for name, shape in {"attn_norm": (WIDTH,), **layer}.items()}
    settings = {
        "context_length": 256,
        "block_count": 1,
        "embedding_length": WIDTH,
        "attention.head_count": 4,
        "attention.layer_norm_rms_epsilon": 1e-5,
        **settings,
    }
    metadata = {
        "general.architecture": architecture,
        **{f"{architecture}.{key}": value for key, value in settings.items()},
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": TOKENS,
        "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256,
    }
    return _random({f"{name}.weight": shape for name, shape in shapes.items()}), metadata


def _attention(architecture):
    norms = {"attn_q_norm": (WIDTH // 4,), "attn_k_norm": (WIDTH // 4,)}
    matrices = {f"attn_{part}": (WIDTH, WIDTH) for part in ("q", "k", "v", "output")}
    return matrices | (norms if architecture.startswith("qwen3") else {})


def _feed_forward(inner, *stack, suffix=""):
    up, down = (*stack, inner, WIDTH), (*stack, WIDTH, inner)
    matrices = {f"ffn_gate{suffix}": up, f"ffn_up{suffix}": up, f"ffn_down{suffix}": down}
    return matrices | {"ffn_norm": (WIDTH,)}


def dense(architecture="llama", inner=WIDTH, is_tied=False):
    layer = _attention(architecture) | _feed_forward(inner)
    return _language_model(architecture, layer, {"feed_forward_length": inner}, is_tied)


def mixture(architecture="llama", has_scale=False):
    """Gemma 4's experts come with a scale each."""
    layer = _attention(architecture) | _feed_forward(WIDTH, EXPERTS, suffix="_exps")
    settings = {"expert_count": EXPERTS, "expert_used_count": EXPERTS}  # so no routing can flip
    settings |= {"feed_forward_length": WIDTH, "expert_feed_forward_length": WIDTH}
    layer["ffn_gate_inp"] = EXPERTS, WIDTH
    tensors, metadata = _language_model(architecture, layer, settings)
    scale = {"blk.0.ffn_down_exps.scale": np.float32([4, 0.5, 8, 2])}
    return tensors | (scale if has_scale else {}), metadata


def latent_attention():
    """MiniCPM3 has DeepSeek's `attn_q_a` and its kin."""
    rank, head, rotary = 64, 64, 32
    layer = {
        "attn_q_a": (rank, WIDTH),
        "attn_q_a_norm": (rank,),
        "attn_q_b": (4 * head, rank),
        "attn_kv_a_mqa": (rank + rotary, WIDTH),
        "attn_kv_a_norm": (rank,),
        "attn_kv_b": (4 * (2 * head - rotary), rank),
        "attn_output": (WIDTH, 4 * head),
    }
    settings = {"attention.q_lora_rank": rank, "attention.kv_lora_rank": rank}
    settings |= {"rope.dimension_count": rotary, "feed_forward_length": WIDTH}
    return _language_model("minicpm3", layer | _feed_forward(WIDTH), settings)


def mamba():
    inner, state, rank = 2 * WIDTH, 32, 64
    layer = {
        "ssm_in": (2 * inner, WIDTH),
        "ssm_conv1d": (inner, 4),
        "ssm_x": (rank + 2 * state, inner),
        "ssm_dt": (inner, rank),
        "ssm_out": (WIDTH, inner),
    }
    settings = {"ssm.conv_kernel": 4, "ssm.inner_size": inner, "ssm.state_size": state}
    settings |= {"ssm.time_step_rank": rank, "attention.head_count": 0, "feed_forward_length": 0}
    tensors, metadata = _language_model("mamba", layer, settings)
    others = {"ssm_conv1d.bias": (inner,), "ssm_dt.bias": (inner,), "ssm_d": (inner,)}
    tensors |= {f"blk.0.{name}": np.ones(shape, "f") for name, shape in others.items()}
    return tensors | {"blk.0.ssm_a": -np.ones((inner, state), "f")}, metadata


def projector():
    """Gemma 3's, for a language model of `WIDTH`. Each of its rows is whole blocks of 32."""
    width, inner, patch, side = 64, 128, 32, 4
    shapes = {
        "v.patch_embd.weight": (width, 3, patch, patch),
        "v.position_embd.weight": (side * side, width),
        **{f"v.blk.0.attn_{part}.weight": (width, width) for part in ("q", "k", "v", "out")},
        **{f"v.blk.0.ln{at}.{part}": (width,) for at in (1, 2) for part in ("weight", "bias")},
        "v.blk.0.ffn_up.weight": (inner, width),
        "v.blk.0.ffn_down.weight": (width, inner),
        "mm.soft_emb_norm.weight": (width,),
        "mm.input_projection.weight": (width, WIDTH),
    }
    settings = {
        "image_size": patch * side,
        "patch_size": patch,
        "embedding_length": width,
        "feed_forward_length": inner,
        "projection_dim": WIDTH,
        "block_count": 1,
        "attention.head_count": 2,
        "attention.layer_norm_epsilon": 1e-6,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    metadata = {
        "general.architecture": "clip",
        "clip.projector_type": "gemma3",
        "clip.has_vision_encoder": True,
        **{f"clip.vision.{key}": value for key, value in settings.items()},
    }
    return _random(shapes), metadata
