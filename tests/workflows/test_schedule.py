"""`optimize`'s schedule, on imagined models whose drop is a known function of speed and time."""

import pytest

from blockwright.workflows.optimizing.schedule import Round, find_fastest, plan_step


@pytest.mark.parametrize("limit", [1.15, 1.5, 2.5, 4])
@pytest.mark.parametrize("power", [1.3, 1.8, 2.5])
def test_it_ends_near_the_fastest_within_the_budget(limit, power):
    rounds = []
    for number in range(8):
        seconds = 20 if number == 0 else 140
        start, step = plan_step(rounds, seconds, 140 * (8 - number))
        speed_up = step * (1 if start is None else rounds[start].speed_up)
        seconds += 0 if start is None else rounds[start].seconds
        drop = ((speed_up - 1) / (limit - 1)) ** power * (1000 / seconds) ** 0.15
        rounds.append(Round(speed_up, drop, seconds))
    assert 0.85 * limit < rounds[find_fastest(rounds)].speed_up <= limit
