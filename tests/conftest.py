import gc
import os
import shutil
import tempfile
from pathlib import Path

# Tests neither depend on the user's kernel cache nor fill it.
_temporary_cache = None
if "BLOCKWRIGHT_CACHE_DIR" not in os.environ:
    _temporary_cache = os.environ["BLOCKWRIGHT_CACHE_DIR"] = tempfile.mkdtemp(prefix="blockwright-")

# Nor do they start a search in the background, which would outlive them.
os.environ["BLOCKWRIGHT_AUTOTUNE"] = "0"

# Workers share the cores, and a thread that spins would hold up the one that it waits for.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report what was never collected as leaked
    if _temporary_cache:
        shutil.rmtree(_temporary_cache, ignore_errors=True)


def pytest_configure():
    import torch

    # Triton reads this when it is first imported, which PyTorch may do at any time.
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_finish():
    """Each collection would otherwise walk through all of PyTorch's and transformers' objects."""
    gc.freeze()


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` needs only PyTorch, Triton, hypothesis and the base install."""
    is_elsewhere = collection_path.parent == Path(__file__).parent and collection_path.name != "gpu"
    return (config.option.markexpr == "gpu" and is_elsewhere) or None
