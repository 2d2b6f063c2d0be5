import pytest
from ranks import Pool
from tiny_models import tiny_model  # noqa: F401


@pytest.fixture(scope="session")
def pools(tmp_path_factory):
    by_size = {size: Pool(size, tmp_path_factory) for size in (2, 3, 4)}
    yield by_size
    for pool in by_size.values():
        pool.close()


@pytest.fixture(params=[2, 3])
def ranks(request, pools):
    return pools[request.param]
