"""Seeded damage to a file's bytes."""

import random


def mutated(data, count, seed=0, within=None):
    """`within` limits changes to the first so many bytes, where a header is."""
    rng = random.Random(seed)
    for _ in range(count):
        own, at = bytearray(data), rng.randrange(min(within or len(data), len(data)))
        kind = rng.randrange(5)
        if kind == 0:
            del own[rng.randrange(len(own)) :]
        elif kind == 1:
            own[at] ^= 1 << rng.randrange(8)
        elif kind == 2:
            own[at : at + 8] = rng.choice([b"\xff" * 8, bytes(8), rng.randbytes(8)])
        elif kind == 3:
            own[at:at] = rng.randbytes(rng.randrange(1, 9))
        else:
            del own[at : at + rng.randrange(1, 9)]
        yield bytes(own)
