"""Training sparse models on several ranks, with torch.distributed.

Start with `data_parallel`, which rebuilds PyTorch's wrappers when layouts change (`unsharding` does
that for FSDP). `tensor_parallel` and `heads` split layers among ranks, with the arithmetic in
`splits` and the collectives in `exchanges`. `saving` and `loading` are checkpoints of the whole
model, as `state` presents it, in the folders of `storage`.
"""

from blockwright.distributed.data_parallel import DataParallel, ShardedDataParallel, check_layouts
from blockwright.distributed.heads import HeadParallel
from blockwright.distributed.loading import load_checkpoint
from blockwright.distributed.saving import save_checkpoint
from blockwright.distributed.state import full_state_dict
from blockwright.distributed.tensor_parallel import ColumnParallel, RowParallel, split_pair

__all__ = [
    "ColumnParallel",
    "DataParallel",
    "HeadParallel",
    "RowParallel",
    "ShardedDataParallel",
    "check_layouts",
    "full_state_dict",
    "load_checkpoint",
    "save_checkpoint",
    "split_pair",
]
