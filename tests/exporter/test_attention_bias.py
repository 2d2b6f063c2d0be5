import pytest
import torch
from programs import assert_agrees, exported, operators
from torch import nn

import blockwright as bw

MASK = bw.masks.sliding_window(90, 40, block=16)


class Biased(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.bias, self.slopes = nn.Parameter(torch.randn(shape)), nn.Parameter(torch.rand(2) / 9)

    def forward(self, q, k, v, key_mask):
        options = {"bias": self.bias, "alibi_slopes": self.slopes, "key_mask": key_mask}
        return bw.attention(q, k, v, MASK, q_offset=90 - q.shape[2], **options)


@pytest.mark.parametrize("queries", [1, 90])
@pytest.mark.parametrize("shape", [(2, 21), (1, 2, MASK.blocks_per_head, 16, 16)], ids=str)
def test_a_learned_bias_exports(shape, queries, tmp_path):
    torch.manual_seed(0)
    q, k, v = (torch.randn(3, 2, length, 16) for length in (queries, 90, 90))
    model, inputs = Biased(*shape), (q, k, v, torch.rand(3, 90) > 0.1)
    program = exported(tmp_path, model, *inputs)
    assert "biased_attention" in operators(program)
    assert_agrees(program, model, *inputs)
