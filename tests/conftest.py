import os
import shutil
import tempfile

# Tests neither depend on the user's kernel cache nor fill it.
_own_cache = None
if "BLOCKWRIGHT_CACHE_DIR" not in os.environ:
    _own_cache = os.environ["BLOCKWRIGHT_CACHE_DIR"] = tempfile.mkdtemp(prefix="blockwright-")


def pytest_unconfigure():
    if _own_cache:
        shutil.rmtree(_own_cache, ignore_errors=True)
