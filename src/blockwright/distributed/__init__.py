"""Training sparse models on several ranks, with torch.distributed."""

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
