"""Who races, for how long, and where each one's tuning starts."""

from typing import NamedTuple

from tests.benchmarks.race import tuning
from tests.benchmarks.race.training import EVERY_NORM, Recipe, Run

SEEDS = 3
WHITENED = Recipe(EVERY_NORM)
EPOCHS = {"narrow": (2, 4, 8), "wide": (1, 2, 4)}


class Contender(NamedTuple):
    recipe: Recipe
    rate: float
    decay: float
    lengths: int = 3  # how many of `EPOCHS` it runs


CONTENDERS = {
    "batch norm": Contender(Recipe(), 0.4, 5e-4),
    "whitening": Contender(WHITENED, 0.8, 5e-4),
    "batch norm, PatchWhitening": Contender(Recipe(patches=True), 0.8, 5e-4),
    "batch norm, Muon": Contender(Recipe(optimizer="muon"), 0.03, 0.1, 2),
    "whitening, Muon": Contender(WHITENED._replace(optimizer="muon"), 0.06, 0.1, 1),
}
VARIANTS = {
    "none": WHITENED,
    "groups of 8": WHITENED._replace(group_size=8),
    "groups of 64": WHITENED._replace(group_size=64),
    "the default layer": WHITENED._replace(group_size=64, momentum="auto", shrinkage=None),
    "3 iterations": WHITENED._replace(iterations=3),
    "7 iterations": WHITENED._replace(iterations=7),
    "only the first and last norm": WHITENED._replace(whitened=(0, 5)),
    "PatchWhitening too": WHITENED._replace(patches=True),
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
        # The hardest bar to beat must not be low for want of decay.
        is_bar = (name, network, each.epochs) == ("batch norm", "wide", EPOCHS["wide"][-1])
        yield tuning.climb(each, score, [("decay", tuning.STEPS["decay"])]) if is_bar else each


def variants(score):
    """Whitening's shortest run on the narrow network, with one choice changed at a time."""
    best = next(tuned("whitening", "narrow", score))
    return {name: best._replace(recipe=recipe) for name, recipe in VARIANTS.items()}


def stems():
    """The shortest narrow run with each first layer, at the rate that its tuning starts from."""
    plain, whitened = (CONTENDERS[name] for name in ("batch norm", "batch norm, PatchWhitening"))
    default = whitened._replace(recipe=whitened.recipe._replace(default_patches=True))
    named = {"plain": plain, "default PatchWhitening": default, "fully white": whitened}
    return {
        name: Run("narrow", x.recipe, EPOCHS["narrow"][0], x.rate, x.decay)
        for name, x in named.items()
    }


def overfitting(name, score):
    """Few images, many epochs and no augmentation, so that every training image is learned."""
    shortest = next(tuned(name, "narrow", score))
    run = shortest._replace(epochs=20, images=10_000, augment=False)
    return tuning.climb(run, score, tuning.both_ways("decay"))
