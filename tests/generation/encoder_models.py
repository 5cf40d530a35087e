"""Small seeded encoder-decoder models, whose greedy text depends on what the encoder read."""

import torch
import transformers

from tests.generation.models import POSITIONS, VOCABULARY_SIZE

MEL_BINS, FRAMES = 8, 20
# Whisper's special tokens are the last of its vocabulary.
STOP, START, ENGLISH, FRENCH, GERMAN, TRANSLATE, TRANSCRIBE, NO_TIMESTAMPS = range(
    VOCABULARY_SIZE - 8, VOCABULARY_SIZE
)
_BART_SIZES = {
    "d_model": 32,
    **dict.fromkeys(["encoder_layers", "decoder_layers"], 2),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 48),
}


def _seeded(auto_class, family, **settings):
    config = transformers.AutoConfig.for_model(family, vocab_size=VOCABULARY_SIZE, **settings)
    torch.manual_seed(0)
    model = auto_class.from_config(config).eval()
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            is_about_position = "embed_positions" in name or "relative_attention" in name
            torch.nn.init.normal_(weight, std=2.0 if is_about_position else 0.3)
    return model


def tiny_translator(family, **settings):
    """`family` is "t5" or one of its kin, or has BART's names for its sizes."""
    sizes = _BART_SIZES | {"max_position_embeddings": POSITIONS}
    if "t5" in family:
        sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
        sizes |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 20}
    tokens = {"pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0}
    return _seeded(transformers.AutoModelForSeq2SeqLM, family, **sizes | tokens | settings)


def tiny_whisper():
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], STOP)
    tokens["decoder_start_token_id"] = START
    model = _seeded(
        transformers.AutoModelForSpeechSeq2Seq,
        "whisper",
        num_mel_bins=MEL_BINS,
        max_source_positions=FRAMES // 2,
        max_target_positions=24,
        **_BART_SIZES | tokens,
    )
    model.generation_config = transformers.GenerationConfig(
        **tokens,
        max_length=24,
        is_multilingual=True,
        lang_to_id={"<|en|>": ENGLISH, "<|fr|>": FRENCH, "<|de|>": GERMAN},
        task_to_id={"translate": TRANSLATE, "transcribe": TRANSCRIBE},
        no_timestamps_token_id=NO_TIMESTAMPS,
        forced_decoder_ids=[[1, None], [2, TRANSCRIBE]],
        suppress_tokens=list(range(START, VOCABULARY_SIZE)),
        begin_suppress_tokens=[3, STOP],
        return_timestamps=False,
    )
    return model
