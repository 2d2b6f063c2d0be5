import pytest
import torch
from torch._subclasses import FakeTensorMode

from blockwright import Layout
from blockwright.interop.indices import index_tensors, layout_of

LAYOUT = Layout([[1, 0, 0], [0, 1, 1]], 2)


def test_index_tensors_are_copies_in_int32():
    row_starts, block_cols = index_tensors(LAYOUT)
    assert (row_starts.tolist(), block_cols.tolist()) == ([0, 1, 3], [0, 1, 2])
    assert row_starts.dtype == block_cols.dtype == torch.int32
    block_cols.zero_()
    assert LAYOUT.block_cols.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "mode", [FakeTensorMode, torch.inference_mode, lambda: torch.device("meta")]
)
def test_index_tensors_are_ordinary_in_any_mode(mode):
    with mode():
        tensors = index_tensors(LAYOUT)
    for tensor in tensors:
        assert type(tensor) is torch.Tensor
        assert tensor.is_cpu
        assert not tensor.is_inference()


def test_the_same_tensors_give_the_same_layout_object():
    tensors = index_tensors(LAYOUT)
    first = layout_of(*tensors, (4, 6), (2, 2))
    assert first == LAYOUT
    assert layout_of(*tensors, [4, 6], [2, 2]) is first
    assert layout_of(*tensors, (3, 6), (2, 2)).shape == (3, 6)


def test_a_change_that_torch_cannot_see_is_noticed_and_checked():
    row_starts, block_cols = index_tensors(LAYOUT)
    layout_of(row_starts, block_cols, (4, 6), (2, 2))
    block_cols.numpy()[0] = 2
    assert layout_of(row_starts, block_cols, (4, 6), (2, 2)).block_cols.tolist() == [2, 1, 2]
    block_cols.numpy()[0] = 3
    with pytest.raises(ValueError, match=r"block_cols\[0\] is 3"):
        layout_of(row_starts, block_cols, (4, 6), (2, 2))


def test_wide_and_strided_indices_are_read_by_value():
    row_starts, block_cols = index_tensors(LAYOUT)
    strided = block_cols.repeat_interleave(2)[::2]
    for _ in range(2):
        assert layout_of(row_starts.long(), strided, (4, 6), (2, 2)) == LAYOUT


def test_indices_on_a_device_are_read_again_only_when_they_change(monkeypatch):
    layout, reads, read = Layout([[1, 0], [0, 1]], 4), [], Layout.from_compressed
    starts, cols = (indices.clone() for indices in layout._index_tensors)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    monkeypatch.setattr(Layout, "from_compressed", lambda *args: reads.append(1) or read(*args))
    for _ in range(3):
        assert layout_of(starts, cols, (8, 8), (4, 4)) == layout
    cols[0] = 1
    assert layout_of(starts, cols, (8, 8), (4, 4)).block_cols.tolist() == [1, 1]
    assert len(reads) == 2
