"""From an ONNX graph to a program, with no PyTorch.

Start with `importing.py`, which is `bw.from_onnx`. It finds the graph and the model's settings
(`source.py`), reads its tensors (`tensors.py`), and translates each operator by its rule
(`translation.py`, `rules/`). `shape_values.py` follows the arithmetic that a graph does on shapes.
`settings.py` adds a Hugging Face model's tokenizer, task and preprocessing, and `pooling.py` an
embedder's pooling. The package `finishing` does the rest.
"""
