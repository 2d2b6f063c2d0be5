"""The loss that makes a pruned model behave as its dense self did."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from blockwright.core.arguments import as_number

_KINDS = ("softmax", "sigmoid", "squared")


def _split_output(output: Any, mask: Tensor | None) -> tuple[Tensor | None, list[Tensor]]:
    if isinstance(output, Tensor):
        return output, []
    if not hasattr(output, "get"):
        raise TypeError(
            "an output must be logits, or a mapping with 'logits' or 'hidden_states', "
            f"got {type(output).__name__}"
        )
    last = output.get("last_hidden_state")
    hidden = output.get("hidden_states") or ([] if last is None else [last])
    if output.get("logits") is None and output.get("start_logits") is not None:
        ends = torch.stack([output["start_logits"], output["end_logits"]])
        ends = ends if mask is None else ends.masked_fill(mask.to(ends.device) == 0, -torch.inf)
        return ends.flatten(0, 1), list(hidden)
    return output.get("logits"), list(hidden)


def _drop_padding(student: Tensor, teacher: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    if student.shape != teacher.shape:
        raise ValueError(
            f"the student gave shape {tuple(student.shape)} and the teacher {tuple(teacher.shape)}"
        )
    dtype = torch.promote_types(student.dtype, torch.float32)
    student, teacher = student.to(dtype), teacher.detach().to(student.device, dtype)
    if mask is not None and student.dim() == 3 and not mask.all():
        return student[mask != 0], teacher[mask != 0]
    return student.reshape(-1, student.shape[-1]), teacher.reshape(-1, student.shape[-1])


def relative_squared_error(student: Tensor, teacher: Tensor) -> Tensor:
    return F.mse_loss(student, teacher) / teacher.square().mean().clamp_min(1e-12)


def _logit_loss(student: Tensor, teacher: Tensor, kind: str, temperature: float) -> Tensor:
    if kind == "squared":
        return F.mse_loss(student, teacher)
    if kind == "sigmoid":
        student, teacher = (F.pad(t.reshape(-1, 1), (0, 1)) for t in (student, teacher))
    log_q, log_p = (F.log_softmax(t / temperature, -1) for t in (student, teacher))
    # A class that the teacher rules out adds nothing, where -inf - -inf would be NaN.
    log_q, log_p = (t.masked_fill(log_p.isneginf(), 0) for t in (log_q, log_p))
    return F.kl_div(log_q, log_p, reduction="batchmean", log_target=True) * temperature**2


def distillation_loss(
    student: Any,
    teacher: Any,
    *,
    attention_mask: Tensor | None = None,
    kind: str | None = None,
    temperature: float = 2.0,
    hidden_weight: float = 1.0,
) -> Tensor:
    """Measure how far a pruned model's output is from the dense model's, as a loss to train on.

    The loss has a term for the logits and one for the hidden states, if the outputs have them. The
    first is the KL divergence at `temperature`, times the square of the temperature. The second is
    the mean, over the hidden states, of the squared error divided by the teacher's mean square.

    Args:
        student: The pruned model's output. It is a tensor of logits, or a mapping as transformers'
            models return, with `logits`, `hidden_states` or both. Without `hidden_states`, any
            `last_hidden_state` is used. A reader's `start_logits` and `end_logits` count as logits.
        teacher: The dense model's output, in the same form. It gets no gradient.
        attention_mask: [batch, tokens], with 0 for padding. Those tokens are left out of every
            three-dimensional tensor.
        kind: How logits are compared: `"softmax"` for exclusive classes, `"sigmoid"` for
            independent labels, or `"squared"` for their mean squared error. The default is
            `"squared"` for a single score, and otherwise `"softmax"`.
        temperature: What the logits are divided by. `"squared"` ignores it.
        hidden_weight: The factor of the hidden states' term. With 0, they are not compared.

    Returns:
        A scalar tensor, in float32 or wider.

    Raises:
        TypeError: An output is neither a tensor nor a mapping.
        ValueError: The outputs differ in their parts or shapes, or hold nothing to compare; or
            `kind`, `temperature` or `hidden_weight` is invalid.
    """
    if kind is not None and kind not in _KINDS:
        raise ValueError(f"kind must be None or one of {_KINDS}, got {kind!r}")
    if not as_number(temperature, "temperature"):
        raise ValueError("temperature must be positive, got 0")
    logits, hidden = _split_output(student, attention_mask)
    teacher_logits, teacher_hidden = _split_output(teacher, attention_mask)
    if (logits is None, len(hidden)) != (teacher_logits is None, len(teacher_hidden)):
        raise ValueError("the student and the teacher must both give logits, and as many states")
    terms = []
    if logits is not None and teacher_logits is not None:
        if logits.dim() == 1:
            logits, teacher_logits = logits[:, None], teacher_logits[:, None]
        kind = kind or ("softmax" if logits.shape[-1] > 1 else "squared")
        terms.append(
            _logit_loss(*_drop_padding(logits, teacher_logits, attention_mask), kind, temperature)
        )
    if as_number(hidden_weight, "hidden_weight"):
        for states in zip(hidden, teacher_hidden, strict=True):
            error = relative_squared_error(*_drop_padding(*states, attention_mask))
            terms.append(error * (hidden_weight / len(hidden)))
    if not terms:
        raise ValueError("the outputs hold neither logits nor hidden states to compare")
    return torch.stack(terms).sum()
