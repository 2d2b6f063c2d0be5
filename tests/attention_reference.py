"""Attention done densely, by PyTorch, in float64."""

import math

import torch


def dense_attention(
    q,
    k,
    v,
    allowed,
    *,
    scale=None,
    key_mask=None,
    bias=None,
    alibi_slopes=None,
    softcap=None,
    q_offset=None,
    kv_offset=None,
    kept=1,
):
    """The output and the log-sum-exp. `kept` multiplies the weights, as dropout does.

    `bias` is a table by distance, or is dense over the whole mask.
    """
    q, k, v = q.double(), k.double(), v.double()
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    rows = torch.arange(q.shape[2])[:, None] + (q_offset or 0)
    cols = torch.arange(k.shape[2]) + (kv_offset or 0)
    allowed = torch.as_tensor(allowed)[..., rows, cols]
    if key_mask is not None:
        allowed = allowed & key_mask.bool()[..., None, None, :]
    scores = q @ k.mT * (1 / math.sqrt(q.shape[3]) if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.double()[..., None, None] * (rows - cols).abs()
    if bias is not None and bias.dim() == 2:
        reach = bias.shape[1] // 2
        scores = scores + bias.double()[:, (cols - rows).clamp(-reach, reach) + reach]
    elif bias is not None:
        scores = scores + bias.double()[..., rows, cols]
    sees_any = allowed.any(-1, keepdim=True)
    scores = scores.masked_fill(~allowed & sees_any, -math.inf)
    out = (scores.softmax(-1) * sees_any * kept) @ v
    return out, scores.logsumexp(-1).masked_fill(~sees_any[..., 0], -math.inf)


def results_and_gradients(results, leaves):
    """The output, the log-sum-exp, and the gradients of a fixed weighted sum of both."""
    weights = [
        torch.arange(r.numel()).remainder(7).sub(3).reshape(r.shape).to(r.dtype) / 4
        for r in results
    ]
    return *results, *torch.autograd.grad(results, leaves, weights)


# The largest error, as a share of the largest value: a few roundings of the result's type, and for
# fp32 those of sums of some hundred terms.
TOLERANCE = {torch.float64: 1e-13, torch.float32: 5e-6, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def assert_all_close(got, expected, dtype):
    for number, (mine, right) in enumerate(zip(got, expected, strict=True)):
        assert mine.shape == right.shape
        largest = max(right.detach().nan_to_num(0, 0, 0).abs().flatten().tolist(), default=0)
        torch.testing.assert_close(
            mine.double(),
            right.double(),
            rtol=0,
            atol=TOLERANCE[dtype] * max(largest, 1),
            msg=lambda text, number=number: f"result {number}: {text}",
        )


def heads(batch, count, length, size, dtype=torch.float32):
    return torch.randn(batch, count, length, size, dtype=dtype, requires_grad=True)


def spread_blocks(blocks, mask):
    """[batch, heads, queries, keys], from a number for each pair in the mask's present blocks."""

    def unpack(item, head):
        layout = mask.layout(batch=item % mask.shape[0], head=head % mask.shape[1])
        return layout.unpack(blocks[item % len(blocks), head % blocks.shape[1], : layout.nnz])

    items, count = (range(max(sizes)) for sizes in zip(blocks.shape, mask.shape[:2], strict=False))
    return torch.stack([torch.stack([unpack(item, head) for head in count]) for item in items])
