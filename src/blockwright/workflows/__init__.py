"""Whole jobs on Hugging Face models, which all load them through `nn/hf/loading.py`.

Each command has a file: start with `prune.py`, `export.py` or `demo.py`; `dry_run.py` is
`prune --dry-run`. They share `text_model.py` (a model with its tokenizer and task), `examples.py`
(texts as batches of tokens), `quality.py` and `costs.py` (speed and size). What depends on the kind
of task is in `tasks/`.
"""
