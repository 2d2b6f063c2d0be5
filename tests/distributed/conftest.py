import pytest
from ranks import Pool
from tiny_models import tiny_model  # noqa: F401


@pytest.fixture(scope="session")
def pools(tmp_path_factory):
    made = {size: Pool(size, tmp_path_factory) for size in (2, 3, 4)}
    yield made
    for pool in made.values():
        pool.close()


@pytest.fixture(params=[2, 3])
def ranks(request, pools):
    return pools[request.param]
