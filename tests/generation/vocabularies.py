"""Small tokenizers of transformers, one for each way of spelling spaces and rare characters."""

import string

import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

SPECIAL = ["<pad>", "<s>", "</s>", "<unk>"]
TEMPLATE = """\
{{ bos_token }}
{% for message in messages %}
    {% if message.role not in ["system", "user", "assistant"] %}
        {{ raise_exception("unknown role") }}
    {% elif message.role == "system" %}
        {% continue %}
    {% endif %}
{{ message.role }}: {% generation %}{{ message.content }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if tools is not none %}{{ tools | tojson }}{% endif %}
{% if add_generation_prompt %}bot:{% endif %}"""


def byte_level():
    """As GPT-2's."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġt", "©Ã"]
    backend = Tokenizer(models.BPE(_numbered(pieces), [("Ġ", "t"), ("©", "Ã")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return _wrapped(backend)


def byte_fallback():
    """As Llama 2's."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.ascii_lowercase, "▁t"]
    backend = Tokenizer(models.BPE(_numbered(pieces), [("▁", "t")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return _wrapped(backend)


def metaspace(**settings):
    """As T5's. It has 96 tokens, as the tiny models do."""
    letters = string.ascii_lowercase
    pieces = ["▁", *letters, *(f"▁{x}" for x in letters), *letters.upper(), *"0123456789:\né"]
    scored = [(piece, -1.0) for piece in _numbered(pieces)]
    backend = Tokenizer(models.Unigram(scored, SPECIAL.index("<unk>")))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return _wrapped(backend, **settings)


def _numbered(pieces):
    return {piece: index for index, piece in enumerate([*SPECIAL, *pieces])}


def _wrapped(backend, chat_template=TEMPLATE):
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    names = dict(zip(["pad_token", "bos_token", "eos_token", "unk_token"], SPECIAL, strict=True))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=chat_template, padding_side="left", **names
    )
