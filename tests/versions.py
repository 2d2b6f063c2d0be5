"""What the oldest PyTorch that we allow cannot do. The page on platforms lists it."""

import pytest
import torch

needs_torch_2_13 = pytest.mark.skipif(torch.__version__ < "2.13", reason="it needs PyTorch 2.13")
