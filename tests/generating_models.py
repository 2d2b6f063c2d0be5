"""Tiny models that generate, with a tokenizer of bytes, so that tokens split characters."""

import functools

import pytest
import tokenizers
import torch
import transformers

from blockwright.finishing.precision import Precision
from blockwright.workflows.demo import read_sentences
from blockwright.workflows.export import ExportSettings, run_export

TEXTS = read_sentences("calibration.txt")
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content | trim }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
CONTEXT = 400
_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.2,
}
_BOTH_SIDES = {"d_model": 64, "init_std": 0.3} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 96}.items()
}
_ALTERNATING = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
_LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
FAMILIES = {
    "GPT2LMHeadModel": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": CONTEXT}
    | {"initializer_range": 0.2},
    "LlamaForCausalLM": _SIZES | {"tie_word_embeddings": True},
    "Qwen2ForCausalLM": _SIZES | {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}},
    "Qwen3ForCausalLM": _SIZES | {"rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    "GemmaForCausalLM": _SIZES | {"num_key_value_heads": 1, "tie_word_embeddings": False},
    "Gemma2ForCausalLM": _SIZES
    | _ALTERNATING
    | {"attn_logit_softcapping": 2.0, "tie_word_embeddings": False},
    "Gemma3ForCausalLM": _SIZES | _ALTERNATING | {"tie_word_embeddings": False},
    "Phi3ForCausalLM": _SIZES
    | {"rope_parameters": _LONG_ROPE, "original_max_position_embeddings": CONTEXT // 2},
    "MistralForCausalLM": _SIZES | {"sliding_window": 70},
    "T5ForConditionalGeneration": {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2}
    | {"num_heads": 4, "decoder_start_token_id": 0},
    "BartForConditionalGeneration": _BOTH_SIDES
    | {"max_position_embeddings": CONTEXT, "decoder_start_token_id": 2},
}
LANGUAGES = "<|en|>", "<|de|>", "<|fr|>"


def _train_tokenizer(special):
    inner = tokenizers.ByteLevelBPETokenizer()
    inner.train_from_iterator(TEXTS, 320, special_tokens=special, show_progress=False)
    return tokenizers.Tokenizer.from_str(inner.to_str())


def save_generator(folder, name, generation=None, **changes):
    torch.manual_seed(0)
    named = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=_train_tokenizer(list(named.values())), model_max_length=CONTEXT, **named
    )
    model_class = getattr(transformers, name)
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "vocab_size": len(tokenizer)}
    model = model_class(model_class.config_class(**FAMILIES.get(name, _SIZES) | ids | changes))
    if name.startswith("T5"):  # or each token's own embedding would make it repeat that token
        model.shared.weight.data /= 20
        for layer in model.decoder.block:
            layer.layer[-1].DenseReluDense.wo.weight.data *= 4
            layer.layer[0].SelfAttention.o.weight.data *= 4
    model.generation_config.update(**generation or {})
    tokenizer.chat_template = None if model.config.is_encoder_decoder else TEMPLATE
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_whisper(folder):
    """Its window is two seconds long."""
    torch.manual_seed(0)
    inner = _train_tokenizer([])
    steering = "<|endoftext|>", "<|startoftranscript|>", *LANGUAGES, "<|translate|>"
    inner.add_special_tokens([*steering, "<|transcribe|>", "<|notimestamps|>"])
    inner.add_tokens([f"<|{tick / 50:.2f}|>" for tick in range(101)])
    end, start = map(inner.token_to_id, steering[:2])
    ids = {
        "pad_token_id": end,
        "bos_token_id": end,
        "eos_token_id": end,
        "decoder_start_token_id": start,
    }
    sizes = {
        "vocab_size": inner.get_vocab_size(),
        "max_source_positions": 100,
        "max_target_positions": 24,
    }
    model = transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(**_BOTH_SIDES, **ids, **sizes, begin_suppress_tokens=None)
    )
    model.generation_config = transformers.GenerationConfig(
        **ids,
        max_length=24,
        is_multilingual=True,
        lang_to_id={name: inner.token_to_id(name) for name in LANGUAGES},
        task_to_id={name: inner.token_to_id(f"<|{name}|>") for name in ("transcribe", "translate")},
        no_timestamps_token_id=inner.token_to_id("<|notimestamps|>"),
        max_initial_timestamp_index=20,
        suppress_tokens=[5, *range(start, start + 6)],
        begin_suppress_tokens=[end],
    )
    model.save_pretrained(folder)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token=steering[0]
    ).save_pretrained(folder)
    transformers.WhisperFeatureExtractor(chunk_length=2).save_pretrained(folder)
    return folder


def export_folder(folder, storage=None, activations="float32", **settings):
    path, precision = (
        folder / f"{storage or activations}.bwx",
        Precision.parse(storage, None, activations),
    )
    run_export(ExportSettings(str(folder), precision, **settings), path, print)
    return path


@pytest.fixture(scope="session")
def generator_file(tmp_path_factory):
    """Exports a family's model in float32, beside the files of transformers."""
    return functools.cache(
        lambda name: export_folder(save_generator(tmp_path_factory.mktemp(name), name))
    )


def load_source(file, **options):
    config = transformers.AutoConfig.from_pretrained(file.parent)
    model = getattr(transformers, config.architectures[0]).from_pretrained(file.parent, **options)
    return transformers.AutoTokenizer.from_pretrained(file.parent), model.requires_grad_(False)


def generate_with_source(model, ids, **options):
    """The new tokens."""
    found = model.generate(torch.tensor([ids]), attention_mask=torch.ones(1, len(ids)), **options)
    return found[0, 1 if model.config.is_encoder_decoder else len(ids) :].tolist()
