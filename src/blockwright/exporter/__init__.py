"""From a PyTorch model, through `torch.export`, to a program, and back to a module.

Start with `exporting.py`, which is `bw.export`. It traces the model (`capture.py`), translates each
operator by its rule (`translation.py`, `rules/`), optimises the graph (`defining.py`), and checks
the program against the model (`checking.py`). `snapshot.py` then puts the model back as it was.
The package `finishing` does the rest.
`module.py` is `bw.to_module`: it builds a `program_module.py` from the operators of `in_torch.py`.
`on_device.py` runs a `Program`'s requests through such a module on a GPU.
"""
