"""The loss that makes a pruned model behave as its dense self did."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from blockwright.core.arguments import as_number

_KINDS = ("softmax", "sigmoid", "squared")


def _parts(output: Any) -> tuple[Tensor | None, list[Tensor]]:
    if isinstance(output, Tensor):
        return output, []
    if not hasattr(output, "get"):
        raise TypeError(
            "an output must be logits, or a mapping with 'logits' or 'hidden_states', "
            f"got {type(output).__name__}"
        )
    last = output.get("last_hidden_state")
    hidden = output.get("hidden_states") or ([] if last is None else [last])
    return output.get("logits"), list(hidden)


def _real_rows(student: Tensor, teacher: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    if student.shape != teacher.shape:
        raise ValueError(
            f"the student gave shape {tuple(student.shape)} and the teacher {tuple(teacher.shape)}"
        )
    real = torch.promote_types(student.dtype, torch.float32)
    student, teacher = student.to(real), teacher.detach().to(student.device, real)
    if mask is not None and student.dim() == 3 and not mask.all():
        return student[mask != 0], teacher[mask != 0]
    return student.reshape(-1, student.shape[-1]), teacher.reshape(-1, student.shape[-1])


def _on_logits(student: Tensor, teacher: Tensor, kind: str, temperature: float) -> Tensor:
    if kind == "squared":
        return F.mse_loss(student, teacher)
    if kind == "sigmoid":
        student, teacher = (F.pad(t.reshape(-1, 1), (0, 1)) for t in (student, teacher))
    own, wanted = (F.log_softmax(t / temperature, -1) for t in (student, teacher))
    # A class that the teacher rules out adds nothing, where -inf - -inf would be NaN.
    own, wanted = (t.masked_fill(wanted.isneginf(), 0) for t in (own, wanted))
    return F.kl_div(own, wanted, reduction="batchmean", log_target=True) * temperature**2


def distillation_loss(
    student: Any,
    teacher: Any,
    *,
    attention_mask: Tensor | None = None,
    kind: str | None = None,
    temperature: float = 2.0,
    hidden_weight: float = 1.0,
) -> Tensor:
    """The divergence of the logits, plus `hidden_weight` times the hidden states' relative error.

    Each output is a tensor of logits, or a mapping with `logits`, `hidden_states` or both, as
    transformers' are. `kind` is "softmax", "sigmoid" for independent labels, or "squared", which is
    the default for a single score. Padding is left out, and the teacher gets no gradient.
    """
    if kind is not None and kind not in _KINDS:
        raise ValueError(f"kind must be None or one of {_KINDS}, got {kind!r}")
    if not as_number(temperature, "temperature"):
        raise ValueError("temperature must be positive, got 0")
    (logits, hidden), (wanted_logits, wanted_hidden) = _parts(student), _parts(teacher)
    if (logits is None, len(hidden)) != (wanted_logits is None, len(wanted_hidden)):
        raise ValueError("the student and the teacher must both give logits, and as many states")
    terms = []
    if logits is not None and wanted_logits is not None:
        if logits.dim() == 1:
            logits, wanted_logits = logits[:, None], wanted_logits[:, None]
        kind = kind or ("softmax" if logits.shape[-1] > 1 else "squared")
        terms.append(
            _on_logits(*_real_rows(logits, wanted_logits, attention_mask), kind, temperature)
        )
    if as_number(hidden_weight, "hidden_weight"):
        for states in zip(hidden, wanted_hidden, strict=True):
            own, wanted = _real_rows(*states, attention_mask)
            error = F.mse_loss(own, wanted) / wanted.square().mean().clamp_min(1e-12)
            terms.append(error * (hidden_weight / len(hidden)))
    if not terms:
        raise ValueError("the outputs hold neither logits nor hidden states to compare")
    return torch.stack(terms).sum()
