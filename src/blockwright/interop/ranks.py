"""Agreeing on a value across the ranks of a process group. Every method is a collective."""

import io
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Result = TypeVar("Result")


def _serialise(value: object) -> bytes:
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def _deserialise(data: bytes) -> Any:
    def place(storage: Any, location: str) -> Any:
        # Each rank has a different GPU.
        return storage.cuda() if location.startswith("cuda") else storage

    return torch.load(io.BytesIO(data), place, weights_only=False)


class Ranks:
    """Without a group, it is this process alone, and nothing is sent."""

    def __init__(self, group: Any = None) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                "group must be a process group that this rank is in, such as "
                f"torch.distributed.group.WORLD, got {type(group).__name__}"
            )
        self.group = group
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()

    @classmethod
    def of(cls, group: Any) -> "Ranks":
        """Here no group means every rank that there is."""
        is_joined = dist.is_available() and dist.is_initialized()
        return cls(dist.group.WORLD if group is None and is_joined else group)

    def __deepcopy__(self, memo: object) -> "Ranks":
        return self

    @property
    def _device_for_cpu_data(self) -> str:
        """NCCL takes only tensors on a GPU.

        The backend's name does not tell: it may also be "cuda:nccl", or "undefined" where PyTorch
        chose it. The configuration always lists devices, as in "cpu:gloo,cuda:nccl".
        """
        devices = [pair.split(":")[0] for pair in dist.get_backend_config(self.group).split(",")]
        return "cpu" if "cpu" in devices else devices[0]

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.size > 1:
            total = (tensor.to(self._device_for_cpu_data) if tensor.is_cpu else tensor).contiguous()
            dist.all_reduce(total, group=self.group)
            if total is not tensor:
                tensor.copy_(total)
        return tensor

    def sums(self, *numbers: float) -> list[float]:
        return self.sum(torch.tensor(numbers, dtype=torch.float64, device="cpu")).tolist()

    def agree(self, fingerprint: int) -> bool:
        """Whether all have the same number, which is below 2^53."""
        return len(set(self.sums(*(fingerprint * (n == self.rank) for n in range(self.size))))) == 1

    def from_each(self, value: Result) -> list[Result]:
        """Every rank's value, in order."""
        if self.size == 1:
            return [value]
        gathered: list[Any] = [None] * self.size
        dist.all_gather_object(gathered, _serialise(value), self.group)
        return list(map(_deserialise, gathered))

    def first_difference(
        self, named: Mapping[str, Result], absent: Result
    ) -> tuple[str, int, Result, Result] | None:
        """A name, a rank that differs on it from the first, the first's value, and that rank's."""
        first, *others = self.from_each(named)
        for rank, other in enumerate(others, 1):
            for name in {**first, **other}:
                if (ours := first.get(name, absent)) != (theirs := other.get(name, absent)):
                    return name, rank, ours, theirs
        return None

    def on_first(self, compute: Callable[[], Result]) -> Result:
        """What `compute` gives on the first rank, which alone calls it. All raise its error."""
        if self.size == 1:
            return compute()
        if self.rank:
            value, error = _deserialise(self._broadcast(b""))
            if error is not None:
                raise error
            return value  # type: ignore[no-any-return]
        try:
            result = compute()
        except Exception as failure:
            with suppress(Exception):  # an error that cannot be sent is still raised here
                self._broadcast(_serialise((None, failure)))
            raise
        self._broadcast(_serialise((result, None)))
        return result

    def _broadcast(self, data: bytes) -> bytes:
        box = [data]
        dist.broadcast_object_list(box, group=self.group, group_src=0)
        return box[0]


ALONE = Ranks()
