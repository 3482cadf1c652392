"""Tiny random models of many architectures, with inputs for each."""

import torch
import transformers

VOCABULARY, WIDTH, INNER, HEADS, LAYERS = 100, 64, 128, 2, 2
SIZES = {
    VOCABULARY: "vocab_size",
    WIDTH: "hidden_size d_model n_embd dim embedding_size word_embed_proj_dim pooler_hidden_size",
    INNER: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim",
    WIDTH + 32: "moe_intermediate_size shared_expert_intermediate_size intermediate_size_mlp",
    WIDTH // HEADS: "head_dim d_kv",
    4: "num_experts num_local_experts n_routed_experts",
    HEADS: "num_attention_heads num_key_value_heads encoder_attention_heads n_heads num_heads "
    "decoder_attention_heads num_hidden_layers num_layers num_decoder_layers encoder_layers "
    "decoder_layers",
}
MLA = {"q_lora_rank": 32, "kv_lora_rank": 32, "n_group": 1, "topk_group": 1, "head_dim": None}
IMAGE = {"image_size": 32, "patch_size": 8}
# Each model's class, and what its config needs besides.
TEXT = {
    "LlamaForCausalLM": {"tie_word_embeddings": True},
    "MistralForCausalLM": {},
    "Qwen2ForCausalLM": {},
    "Qwen3ForCausalLM": {},
    "Gemma2ForCausalLM": {},
    "Gemma3ForCausalLM": {},
    "Phi3ForCausalLM": {},
    "GPT2LMHeadModel": {},
    "GPTNeoXForCausalLM": {},
    "OPTForCausalLM": {},
    "BloomForCausalLM": {},
    "FalconForCausalLM": {},
    "BertForMaskedLM": {},
    "RobertaModel": {},
    "DistilBertModel": {},
    "DebertaV2Model": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "ModernBertModel": {},
    "MixtralForCausalLM": {},
    "Qwen2MoeForCausalLM": {},
    "Qwen3MoeForCausalLM": {},
    "OlmoeForCausalLM": {},
    "GraniteMoeForCausalLM": {},
    "GptOssForCausalLM": {},
    "Llama4ForCausalLM": {"num_experts_per_tok": 4},
    "DeepseekV3ForCausalLM": {**MLA, "first_k_dense_replace": 1},
    "MambaForCausalLM": {"time_step_rank": 32, "state_size": 8},
    "Mamba2ForCausalLM": {"num_heads": 4, "n_groups": 1, "state_size": 16, "chunk_size": 8},
    "JambaForCausalLM": {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_dt_rank": 32},
}
PAIRS = {
    "T5ForConditionalGeneration": {},
    "BartForConditionalGeneration": {},
    "MarianMTModel": {"decoder_vocab_size": VOCABULARY},
}
IMAGES = {
    "ViTForImageClassification": IMAGE,
    "Dinov2Model": IMAGE,
    "CLIPVisionModel": IMAGE,
    "SiglipVisionModel": IMAGE,
    "ConvNextModel": {"hidden_sizes": [32, 64], "depths": [1, 1], "num_stages": 2},
    "ResNetModel": {"hidden_sizes": [128, 128], "depths": [1, 1], "embedding_size": 32},
    "SwinModel": {"embed_dim": 32, "depths": [1, 1], "num_heads": [2, 2], "window_size": 4},
}
SOUNDS = {
    "WhisperForConditionalGeneration": {"max_source_positions": 16},
    "Wav2Vec2Model": {"conv_dim": [32] * 7, "num_conv_pos_embeddings": 16},
    "ASTModel": {"max_length": 32, "num_mel_bins": 32},
}
MODELS = TEXT | PAIRS | IMAGES | SOUNDS
TOKENS = torch.arange(3, 3 + 2 * 12).reshape(2, 12) * 7 % VOCABULARY


def tiny(name, **changes):
    """Every expert is chosen, so that no rounding can flip a route."""
    kind = getattr(transformers, name)
    usual = kind.config_class()
    settings = {key: size for size, keys in SIZES.items() for key in keys.split()}
    settings |= {"num_experts_per_tok": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    settings |= {"decoder_start_token_id": 1}
    known = usual.to_dict().keys() | usual.attribute_map.keys()
    settings = {key: settings[key] for key in settings.keys() & known}
    if name in IMAGES and "depths" in MODELS[name]:
        settings = {}
    settings = {k: v for k, v in (settings | MODELS[name] | changes).items() if v is not None}
    torch.manual_seed(0)
    return kind(kind.config_class(**settings)).eval()


def inputs_for(name):
    def noise(*shape):
        return torch.randn(shape, generator=torch.Generator().manual_seed(1))

    if name in IMAGES:
        return {"pixel_values": noise(2, 3, 32, 32)}
    if name.startswith("Whisper"):
        return {"input_features": noise(2, 80, 32), "decoder_input_ids": TOKENS}
    if name in SOUNDS:
        return {"input_values": noise(2, 32, 32) if name == "ASTModel" else noise(2, 4000)}
    return {"input_ids": TOKENS, **({"decoder_input_ids": TOKENS} if name in PAIRS else {})}


@torch.no_grad()
def output_of(model, name="LlamaForCausalLM"):
    return model(**inputs_for(name))[0]


def error_of(got, expected):
    return ((got.double() - expected.double()).norm() / expected.double().norm()).item()
