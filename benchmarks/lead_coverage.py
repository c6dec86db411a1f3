"""How often the interval of a winner's lead holds the true difference, on simulated right and wrong answers."""

import random
from statistics import NormalDist

from orchestrator.store.paired import paired_difference

CASES = ((30, 1, 0.0), (200, 1, 0.0), (30, 3, 0.2), (200, 2, 0.2), (200, 3, 0.2), (200, 5, 0.2), (1000, 2, 0.4))
"""Problems, seeds, and the standard deviation of a seed's skill."""
_NOISE = 0.5


def simulate(problems: int, seeds: int, spread: float, gap: float, sweeps: int) -> tuple[float, float]:
    """The shares of sweeps whose interval holds the truth, and that call one setting surely ahead."""
    draw, covered, sure = random.Random(0), 0, 0
    # An answer is right if skill and luck exceed the problem's difficulty, which is partly the setting's own.
    truth = NormalDist(sigma=(1 + 2 * _NOISE**2 + spread**2) ** 0.5).cdf(gap) - 0.5

    def runs(skill: float, common: list[float]) -> list[list[float]]:
        difficulties = [draw.gauss(difficulty, _NOISE) for difficulty in common]
        skills = [draw.gauss(skill, spread) for _ in range(seeds)]
        return [[float(draw.gauss(own, _NOISE) > difficulty) for difficulty in difficulties] for own in skills]

    for _ in range(sweeps):
        common = [draw.gauss(0, 1) for _ in range(problems)]
        found = paired_difference(runs(gap, common), runs(0, common))
        covered += found.low <= truth <= found.high
        sure += found.is_sure
    return covered / sweeps, sure / sweeps


if __name__ == "__main__":
    print("| problems | seeds | covered | sure, of equals | sure, 15 points apart |\n" + "| --- " * 5 + "|")
    for case in CASES:
        (covered, found), (_, mistaken) = simulate(*case, 0.48, 1000), simulate(*case, 0, 1000)
        print(f"| {case[0]:,} | {case[1]} | {covered:.1%} | {mistaken:.1%} | {found:.0%} |", flush=True)
