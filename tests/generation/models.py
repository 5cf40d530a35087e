"""Small seeded models of transformers, whose greedy text varies from token to token."""

import torch
import transformers

VOCABULARY_SIZE = 96
POSITIONS = 64

_GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2}
_WINDOW = {"sliding_window": 6}
# What each family needs, beyond the common sizes, to be small and to show what sets it apart.
FAMILIES = {
    "bloom": {"tie_word_embeddings": False},
    "falcon": {},
    "gemma2": _GROUPED | _WINDOW | {"head_dim": 8, "tie_word_embeddings": False},
    "gpt2": {},
    "gpt_bigcode": {},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 6},
    "gpt_neox": {"intermediate_size": 48},
    "gptj": {"rotary_dim": 4, "n_inner": 16},
    "llama": _GROUPED,
    "mistral": _GROUPED | _WINDOW,
    "mixtral": _GROUPED | {"num_local_experts": 4},
    "mpt": {"max_seq_len": POSITIONS, "tie_word_embeddings": False},
    "olmo": _GROUPED | {"clip_qkv": 2.0},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16},
    "phi": _GROUPED,
    "phi3": _GROUPED,
    "qwen2": _GROUPED | _WINDOW | {"use_sliding_window": True, "max_window_layers": 1},
    "qwen3": _GROUPED | {"head_dim": 16},
    "stablelm": _GROUPED,
}


def tiny_model(family, seed=0, **settings):
    """`family` is a `model_type`. The model has no stop token unless `settings` give one."""
    common = {
        "vocab_size": VOCABULARY_SIZE,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": POSITIONS,
        "pad_token_id": 0,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    config = transformers.AutoConfig.for_model(
        family, **common | FAMILIES.get(family, {}) | settings
    )
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    # With transformers' own small weights, a model repeats one token whatever came before.
    for weight in model.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=0.3)
    return model


def tiny_llama(seed=0, **settings):
    return tiny_model("llama", seed, **settings)
