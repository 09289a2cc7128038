"""Who races, for how long, and where each one's tuning starts."""

from typing import NamedTuple

from tests.benchmarks.race import tuning
from tests.benchmarks.race.training import Recipe, Run

SEEDS = 3
EPOCHS = {"narrow": (2, 4, 8), "wide": (1, 2, 4)}


class Contender(NamedTuple):
    recipe: Recipe
    rate: float
    decay: float
    lengths: int = 3  # how many of `EPOCHS` it runs


CONTENDERS = {
    "batch norm": Contender(Recipe(), 0.4, 5e-3),
    "whitening": Contender(Recipe(whitened=True), 0.8, 5e-3),
    "batch norm, PatchWhitening": Contender(Recipe(patches=True), 0.8, 5e-3),
    "batch norm, Muon": Contender(Recipe(optimizer="muon"), 0.06, 0.1, 2),
    "whitening, Muon": Contender(Recipe(whitened=True, optimizer="muon"), 0.06, 0.1, 1),
}


def seeded(run):
    return [run._replace(seed=seed) for seed in range(SEEDS)]


def tuned(name, network, score):
    """A contender's best run of each length, shortest first."""
    recipe, rate, decay, lengths = CONTENDERS[name]
    shortest = Run("narrow", recipe, EPOCHS["narrow"][0], rate, decay)
    run = tuning.climb(shortest, score, tuning.both_ways("rate", "decay"))
    if network != "narrow":  # Its runs take three times as long, so it keeps that decay.
        shortest = run._replace(network=network, epochs=EPOCHS[network][0])
        run = tuning.climb(shortest, score, tuning.both_ways("rate"))
    for each in tuning.over_lengths(run, EPOCHS[network][:lengths], score):
        # The bar to beat must not be low for want of the right decay.
        is_bar = (name, each.epochs) == ("batch norm", EPOCHS[network][-1])
        yield tuning.climb(each, score, tuning.both_ways("decay")) if is_bar else each
