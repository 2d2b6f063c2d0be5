"""Benchmarks of whole models.

Start with `builtin.py`, which times exported models beside ONNX Runtime. `user_program.py` measures
a user's file on their data, and `llm.py` times text generation. `texts.py` times trained models on
real texts beside OpenVINO too, with the help of the `text_*.py` files. `generating.py` times
exported language models beside llama.cpp, and `sequence_to_sequence.py` T5 and Whisper beside
CTranslate2.
"""

# Here, so that the suite's catalogue can name them without importing PyTorch.
BUILTIN_CASES = "eager", "distilbert", "resnet", "dispatch", "start", "memory"

TEXT_MODELS = (
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
)
TEXT_ACTIVATIONS = {"int8": "int8", "bfloat16": "float", "float32": "float"}
"""A row for each type of activations that `texts.py` times, with the peers' precision beside it."""

GENERATING_CASES = "prompt", "decoding", "deep", "batch", "memory"
