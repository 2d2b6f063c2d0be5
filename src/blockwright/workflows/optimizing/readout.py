"""What a pruned model learns from the original: its result, and the last states behind that."""

import copy
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from blockwright.formats.preprocessing import PIXEL_VALUES
from blockwright.program.notes import MASK
from blockwright.prune.runner import transformer_layer_of
from blockwright.prune.sensitivity import project_randomly, result_tensors
from blockwright.runtime.text import POOLING_MASK
from blockwright.workflows.image_model import ImageModel
from blockwright.workflows.text_model import Batch, TextModel

Answers = Mapping[str, Tensor]
"""A `result` and `states`."""


class Readout(NamedTuple):
    """How to get a model's `Answers`."""

    last_layer: str
    pooling: nn.Module | None
    reads_first_token: bool = False

    def to(self, device: torch.device) -> "Readout":
        return self._replace(pooling=self.pooling and copy.deepcopy(self.pooling).to(device))

    def __call__(self, model: nn.Module, inputs: Batch) -> dict[str, Tensor]:
        weight, seen = next(model.parameters()), list[Tensor]()
        given = {
            name: x.to(weight if name == PIXEL_VALUES else weight.device)
            for name, x in inputs.items()
        }
        pooled = given.pop(POOLING_MASK, given.get(MASK))
        layer = model.get_submodule(self.last_layer)
        with layer.register_forward_hook(lambda _, __, y: seen.append(result_tensors(y)[0])):
            output = model(**given)
        if self.pooling is not None:
            result = self.pooling(output[0].float(), pooled)
        elif "start_logits" in output:
            result = torch.stack([output["start_logits"], output["end_logits"]], 1)
        elif (result := output.get("logits", output.get("pooler_output"))) is None:
            result = output[0][:, 0]
        return {"result": result, "states": seen[0][:, :1] if self.reads_first_token else seen[0]}


def find_readout(model: TextModel | ImageModel, last_reader: str, batch: Batch) -> Readout:
    """A model that reads only its first token should spend nothing on the others' states."""
    module, last = model.module, transformer_layer_of(model.module, last_reader)
    name = next(name for name, layer in module.named_modules() if layer is last)
    pooling = model.head if isinstance(model, TextModel) and model.task.pools_tokens else None
    with torch.enable_grad():
        result, states = Readout(name, pooling)(module, batch).values()
        projected = project_randomly(result, are_logits=False, generator=torch.Generator())
        (gradient,) = torch.autograd.grad(projected, states)
    return Readout(name, pooling, reads_first_token=not gradient[:, 1:].any())
