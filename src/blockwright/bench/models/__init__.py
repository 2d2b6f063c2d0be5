"""Benchmarks of whole models.

Start with `builtin.py`, which times exported models beside ONNX Runtime. `user_program.py` measures
a user's file on their data, and `llm.py` times text generation.
"""

# Here, so that the suite's catalogue can name them without importing PyTorch.
BUILTIN_CASES = "eager", "distilbert", "resnet", "dispatch", "start", "memory"
