"""A Hugging Face image model, and its preprocessing, checked against transformers' own."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from blockwright.core.extras import require
from blockwright.formats.model_files import PROCESSOR_SETTINGS
from blockwright.formats.pictures import Picture
from blockwright.formats.preprocessing import PIXEL_VALUES, Preprocessing
from blockwright.nn.hf.loading import ModelLoader
from blockwright.program.notes import Notes
from blockwright.tasks import Task
from blockwright.workflows.text_model import Batch

_PROBE_SIZES = (333, 500), (641, 427), (37, 20)
_PATCH_PIXELS = 16 * 16


def read_preprocessing(loader: ModelLoader, config: Any) -> Preprocessing:
    """A `ValueError` says why the model's image processor cannot be repeated."""
    pillow = require("PIL.Image", extra="hf", purpose="reading a model's image processor")
    processor, channels = loader.load_image_processor(), getattr(config, "num_channels", 3)
    steps = Preprocessing.from_processor(processor.to_dict(), channels)
    rng = np.random.default_rng(0)
    for size in _PROBE_SIZES:
        noise = pillow.fromarray(rng.integers(256, size=(*size, 3), dtype=np.uint8))
        image = noise.convert("RGB" if channels == 3 else "L")
        (wanted,) = processor(image, return_tensors="np")[PIXEL_VALUES]
        actual = steps.apply(Picture("", image))
        if actual.shape != wanted.shape or not np.allclose(actual, wanted, 1e-5, 1e-4):
            raise ValueError(
                f"its {type(processor).__name__} does more than Blockwright can repeat"
            )
    return steps


@dataclass(frozen=True)
class ImageModel:
    loader: ModelLoader
    module: nn.Module
    task: Task
    notes: Notes
    preprocessing: Preprocessing

    @property
    def max_tokens(self) -> int:
        """What a picture counts as, in settings that are given in tokens."""
        height, width = self.preprocessing.size
        return max(height * width // _PATCH_PIXELS, 1)

    def make_batch(self, pictures: Sequence[Picture]) -> Batch:
        return {
            PIXEL_VALUES: torch.from_numpy(np.stack([*map(self.preprocessing.apply, pictures)]))
        }

    def save_settings(self, folder: Path) -> None:
        """Write all that the model's folder holds, but for the weights of `module`."""
        config: Any = self.module.config
        config.save_pretrained(folder)
        shutil.copyfile(str(self.loader.find_file(PROCESSOR_SETTINGS)), folder / PROCESSOR_SETTINGS)
