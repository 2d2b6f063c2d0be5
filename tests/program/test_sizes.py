import operator
import random

import numpy as np

from blockwright.program import sizes
from blockwright.program.lower.regions import Buffer, Region
from blockwright.program.tokens import TokenReader


def test_expressions_evaluate_as_integers_do_and_read_back():
    rng = random.Random(0)
    for _ in range(500):
        known = {"a": rng.randint(1, 9), "b": rng.randint(1, 9)}
        pool = [*((sizes.size_named(name), n) for name, n in known.items()), (3, 3), (-2, -2)]
        for _ in range(4):
            (x, i), (y, j) = rng.choice(pool), rng.choice(pool)
            function = rng.choice(
                [operator.add, operator.sub, operator.mul, operator.floordiv, min, max]
            )
            if function in (min, max):
                pool.append((sizes.call(function.__name__, x, y), function(i, j)))
            elif j:
                pool.append((function(x, y), function(i, j)))
        size, value = pool[-1]
        assert sizes.evaluate(size, known) == value
        assert TokenReader(str(size), known).size() == size


def test_a_reshaped_view_is_the_one_that_numpy_gives():
    rng, base = random.Random(0), np.arange(4 * 6 * 2).reshape(4, 6, 1, 2)
    for _ in range(300):
        array = base.transpose(rng.sample(range(4), 4))[:: rng.choice([1, 1, 2, -1])]
        shape = [rng.choice([1, 2, 3, 4]) for _ in range(2)]
        if array.size % np.prod(shape):
            continue
        shape.insert(rng.randrange(3), array.size // int(np.prod(shape)))
        strides = tuple(stride // 8 for stride in array.strides)
        view = Region("int64", array.shape, strides, Buffer(0)).reshape(tuple(shape))
        wanted = array.reshape(shape)
        assert (view is not None) == np.shares_memory(wanted, base)
        if view is not None:
            found = np.lib.stride_tricks.as_strided(array, shape, np.multiply(view.strides, 8))
            assert np.array_equal(found, wanted)
