"""How often `compare --history` names a change that is not there, or misses one that is.

The histories are simulated and seeded. The peer compares each run with the one before, as a gate of
5% on two nightly runs does.
"""

import math
import random
from itertools import pairwise

from mltrace.comparison import levels

HISTORIES = 1000
MIN_EFFECT, PEER_LIMIT = 0.02, 0.05
SIGMA = 0.02


def normal(rng, count):
    return [rng.gauss(0, SIGMA) for _ in range(count)]


def busy_nights(rng, count):
    """One night in twenty is slower by 10 to 50%."""
    slow = (math.log(rng.uniform(0.5, 0.9)) * (rng.random() < 0.05) for _ in range(count))
    return [a + b for a, b in zip(normal(rng, count), slow, strict=True)]


def correlated(rng, count):
    """Each night keeps half of the noise of the night before."""
    noise = normal(rng, count)
    for n in range(1, count):
        noise[n] = noise[n - 1] / 2 + math.sqrt(0.75) * noise[n]
    return noise


def uneven(rng, count):
    """The last third of the nights is three times as noisy as the others."""
    return [x * (1.5 if 3 * n >= 2 * count else 0.5) for n, x in enumerate(normal(rng, count))]


def ours(values):
    return [level[0] for level in levels.find(values, MIN_EFFECT)[1:]]


def peer(values):
    return [n for n, (a, b) in enumerate(pairwise(values), 1) if abs(b / a - 1) > PEER_LIMIT]


def rates(detect, noise, count, ratio, histories=HISTORIES):
    """Return the shares of histories with a false change, a missed one, and one in its place."""
    rng, false, missed, exact = random.Random(f"{count} {ratio} {noise.__name__}"), 0, 0, 0
    for _ in range(histories):
        at = rng.randint(2, count - 2)
        values = [math.exp(x) * (ratio if n >= at else 1) for n, x in enumerate(noise(rng, count))]
        found = detect(values)
        is_found = ratio != 1 and any(abs(n - at) <= 2 for n in found)
        false += len(found) > is_found
        missed += ratio != 1 and not is_found
        exact += is_found and at in found
    return false / histories, missed / histories, exact / histories


if __name__ == "__main__":
    print("noise        runs  change  false  missed  exact   peer: false  missed")
    for noise in (normal, busy_nights, correlated, uneven):
        for count in (10, 30, 100):
            for ratio in (1, 0.95, 0.9, 0.8, 0.35):
                false, missed, exact = rates(ours, noise, count, ratio)
                peer_false, peer_missed, _ = rates(peer, noise, count, ratio)
                print(
                    f"{noise.__name__:12} {count:4} {ratio - 1:+7.0%} {false:6.1%} {missed:7.1%} "
                    f"{exact:6.1%} {peer_false:13.1%} {peer_missed:7.1%}"
                )
