"""`bw.to_module`"""

from torch import nn

from blockwright.core.files import PathLike
from blockwright.exporter.program_module import ProgramModule
from blockwright.runtime import Program, load
from blockwright.runtime.cascade import warn_of_skipped_stage


def to_module(program: Program | PathLike, *, cuda_graphs: bool = False) -> nn.Module:
    """Turn an exported program into a `torch.nn.Module`, so that it can run on a GPU.

    The module is for inference. It takes the program's inputs by position or by name, and returns a
    dict of tensors by output name. Sparse layers and sparse attention run on Blockwright's kernels,
    and everything else on PyTorch's.

    Weights and embedding tables are unpacked to float32, and then follow `.cuda()`, `.half()` and
    the like. Other constants stay float32. A layer that was exported with int8 activations has the
    same weights here, but does not round its inputs. Of a cascade, it runs only the larger model,
    and warns of that.

    A call raises `bw.runtime.LayerError` if an index is out of range or an integer is divided by
    zero. Checking for that costs one wait for the device, at the end of the call.

    Args:
        program: The path of a `.bwx` file, or a loaded `bw.runtime.Program`.
        cuda_graphs: On a GPU, capture a CUDA graph when a set of input shapes comes for the second
            time, and replay it afterwards. The last 64 sets are remembered. Such a module serves
            one thread at a time.

    Returns:
        The module, on the CPU and in float32.

    Raises:
        FormatError: If the file is damaged, or is not a program.
        OSError: If the file cannot be read.
        ValueError: If the program computes a weight where it should store it, or if `cuda_graphs`
            is set and the program has a branch or a loop.
    """
    loaded = program if isinstance(program, Program) else load(program)
    warn_of_skipped_stage(loaded._definition, "a module")
    return ProgramModule(loaded._definition, cuda_graphs)
