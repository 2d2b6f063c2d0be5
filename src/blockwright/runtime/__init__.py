"""Loading and running a program. It needs neither PyTorch nor a compiler."""

from blockwright.core.errors import LayerError
from blockwright.runtime.futures import ProgramFuture
from blockwright.runtime.program import Program, assemble, load
from blockwright.runtime.ray_cluster import local_ray
from blockwright.runtime.ray_data import map_dataset

__all__ = ["LayerError", "Program", "ProgramFuture", "assemble", "load", "local_ray", "map_dataset"]
