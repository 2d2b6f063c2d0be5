"""Rounding weights to four bits, in groups of 32 inputs.

A weight is its output's scale times a byte, and that byte is `nibble x step + base`, with a step
and a base for each group. So a kernel makes bytes of nibbles with a multiplication and an addition,
and sums a whole row exactly.
"""

from typing import NamedTuple

import numpy as np

from blockwright.weights.base import Array

GROUP = 32
LARGEST_NIBBLE, LARGEST_STEP, LARGEST_BYTE = 15, 16, 127

_NARROWINGS = 0, 1, 2  # of the step that would span a group; clipping its ends often pays
_DAMPING = 0.01  # of the mean of the moments' diagonal, as in GPTQ (Frantar et al. 2022)


class Levels(NamedTuple):
    """Each is [..., group, input, output]. Steps and bases have one input."""

    nibbles: Array
    steps: Array
    bases: Array


def _nearest(groups: Array, steps: Array, bases: Array) -> Array:
    nibbles = (groups - bases) / steps
    return np.asarray(np.rint(nibbles, out=nibbles).clip(0, LARGEST_NIBBLE, out=nibbles))


def _allow(bases: Array, steps: Array, has_zero: Array) -> Array:
    """The nearest that keep every byte in range. A weight of zero must stay exactly that."""
    highest = LARGEST_BYTE - LARGEST_NIBBLE * steps
    multiples = np.rint(bases / steps).clip(
        -np.minimum(LARGEST_BYTE // steps, LARGEST_NIBBLE), np.minimum(highest // steps, 0)
    )
    free = np.rint(bases).clip(-LARGEST_BYTE, highest)
    return np.asarray(np.where(has_zero, multiples * steps, free))


def _choose_grids(groups: Array, has_zero: Array) -> tuple[Array, Array]:
    """The steps and bases with the least squared error, of a few that are tried."""
    low, high = groups.min(-2, keepdims=True), groups.max(-2, keepdims=True)
    # With a step of 16, no range of bytes holds zero.
    spanning = np.minimum(
        np.ceil((high - low) / LARGEST_NIBBLE), np.float32(LARGEST_STEP) - has_zero
    )
    tried = []
    for narrowing in _NARROWINGS:
        steps = np.maximum(spanning - narrowing, 1)
        bases = _allow((low + high - LARGEST_NIBBLE * steps) / 2, steps, has_zero)
        fitted = (groups - _nearest(groups, steps, bases) * steps).mean(-2, keepdims=True)
        bases = _allow(fitted, steps, has_zero)
        errors = groups - bases - _nearest(groups, steps, bases) * steps
        tried.append((np.square(errors).sum(-2, keepdims=True), steps, bases))
    losses, all_steps, all_bases = zip(*tried, strict=True)
    best = np.argmin(losses, 0)
    return np.choose(best, all_steps), np.choose(best, all_bases)


def _as_groups(weights: Array) -> Array:
    return weights.reshape(
        *weights.shape[:-2], weights.shape[-2] // GROUP, GROUP, weights.shape[-1]
    )


def round_to_nearest(weights: Array) -> Levels:
    """`weights` is float32 [..., input, output], in units of each output's scale."""
    groups = _as_groups(weights)
    steps, bases = _choose_grids(groups, (groups == 0).any(-2, keepdims=True))
    return Levels(_nearest(groups, steps, bases), steps, bases)


def _find_feedback(moments: Array) -> Array:
    """U, where the moments are U D U.T, and U is upper triangular with ones on its diagonal."""
    diagonal = np.diagonal(moments, axis1=1, axis2=2)
    typical = diagonal.sum(1) / np.maximum(np.count_nonzero(diagonal, 1), 1)
    damping = _DAMPING * np.where(typical > 0, typical, 1)[:, None, None]
    damped = moments + np.eye(moments.shape[1]) * damping
    upper = np.linalg.cholesky(damped[:, ::-1, ::-1])[:, ::-1, ::-1]
    return np.asarray(upper / np.diagonal(upper, axis1=1, axis2=2)[:, None], np.float32)


def round_with_feedback(weights: Array, moments: Array) -> Levels:
    """Round [matrix, input, output] input by input. Later weights make up for earlier errors.

    `moments` are the second moments of each matrix's inputs. Weights of zero are left as they are.
    """
    feedback, errors, found = _find_feedback(moments), np.zeros_like(weights), []
    for first in range(0, weights.shape[1], GROUP):
        own = slice(first, first + GROUP)
        group, inner, is_zero = weights[:, own], feedback[:, own, own].mT, weights[:, own] == 0
        owed = feedback[:, :first, own].mT @ errors[:, :first]
        expected = np.where(is_zero, 0, group + np.linalg.inv(inner) @ owed)
        steps, bases = _choose_grids(expected, is_zero.any(1, keepdims=True))
        nibbles, targets, missed = np.empty_like(group), group + owed, errors[:, own]
        for row in range(GROUP):
            at = np.s_[:, row : row + 1]
            target = targets[at] + inner[at][..., :row] @ missed[:, :row]
            nibbles[at] = _nearest(np.where(is_zero[at], 0, target), steps, bases)
            missed[at] = group[at] - (nibbles[at] * steps + bases)
        found.append((nibbles, steps, bases))
    return Levels(*(np.stack(parts, 1) for parts in zip(*found, strict=True)))
