"""Loading and running a program. It needs neither PyTorch nor a compiler.

Start with `program.py`, the class that users call. For each call, `requests.py` checks the inputs
(`arguments.py`), makes a plan for their shapes (`plan.py`) and runs that (`engine.py`). A padded
batch goes through `unpadded.py` first. `batching.py` is `Program.map`, `batch_queue.py` the same
for many callers, `workers.py` the threads behind `submit`, and `text.py` the tokenizer, over
`truncation.py` and `windows.py`. The `ray_` files share the work out over a cluster.
"""

from blockwright.core.errors import LayerError
from blockwright.program.operators.custom import register_operator
from blockwright.runtime.futures import ProgramFuture
from blockwright.runtime.program import Program, assemble, load
from blockwright.runtime.ray_cluster import local_ray
from blockwright.runtime.ray_data import map_dataset

__all__ = [
    "LayerError",
    "Program",
    "ProgramFuture",
    "assemble",
    "load",
    "local_ray",
    "map_dataset",
    "register_operator",
]
