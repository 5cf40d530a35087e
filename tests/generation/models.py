"""Small seeded models of transformers, whose greedy text varies from token to token."""

import torch
import transformers

VOCABULARY_SIZE = 96
POSITIONS = 64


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
    config = transformers.AutoConfig.for_model(family, **common | settings)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    # With transformers' own small weights, a model repeats one token whatever came before.
    for weight in model.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=0.3)
    return model


def tiny_llama(seed=0, **settings):
    sizes = {"intermediate_size": 48, "num_key_value_heads": 2}
    return tiny_model("llama", seed, **sizes | settings)
