"""Seeded damage to a file's bytes."""

import random


def mutated(data, count, seed=0, within=None):
    """`within` limits changes to the first so many bytes, where a header is."""
    rng = random.Random(seed)
    for _ in range(count):
        damaged, at = bytearray(data), rng.randrange(min(within or len(data), len(data)))
        mutation = rng.randrange(5)
        if mutation == 0:
            del damaged[rng.randrange(len(damaged)) :]
        elif mutation == 1:
            damaged[at] ^= 1 << rng.randrange(8)
        elif mutation == 2:
            damaged[at : at + 8] = rng.choice([b"\xff" * 8, bytes(8), rng.randbytes(8)])
        elif mutation == 3:
            damaged[at:at] = rng.randbytes(rng.randrange(1, 9))
        else:
            del damaged[at : at + rng.randrange(1, 9)]
        yield bytes(damaged)
