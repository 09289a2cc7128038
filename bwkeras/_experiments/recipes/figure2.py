"""Figure 2: the SND of full whitening, by dimension and by batch size."""

from matplotlib.figure import Figure

from bwkeras._experiments.recipes import sweeps
from bwkeras._experiments.recipes.base import Claim, Json, PaperRecipe
from bwkeras._experiments.recipes.style import panels

_WHITENING = ("PCA", "ZCA", "CD")


def measure(settings: Json, seed: int) -> Json:
    labels = ("BN", *_WHITENING)
    return {
        "dimension": settings["dimension"],
        "batch_size": settings["batch_size"],
        "by_dimension": sweeps.measure(settings, "dimension", labels, seed),
        "by_batch_size": sweeps.measure(settings, "batch_size", labels, seed),
    }


def claims(numbers: Json) -> list[Claim]:
    wider, larger = numbers["by_dimension"], numbers["by_batch_size"]
    return [
        sweeps.below(
            "PCA has the largest SND in every dimension", wider, ("BN", "ZCA", "CD"), ["PCA"]
        ),
        sweeps.below("BN has the smallest", wider, ["BN"], _WHITENING),
        sweeps.below("ZCA's is below CD's", wider, ["ZCA"], ["CD"]),
        sweeps.monotonic("Every whitening's SND grows with the dimension", wider, _WHITENING, 1),
        sweeps.monotonic("Larger batches lower ZCA's and CD's", larger, ("ZCA", "CD"), -1),
        sweeps.flat("PCA's is nearly the same at every batch size", larger, "PCA"),
    ]


def draw(numbers: Json) -> Figure:
    figure, (left, right) = panels(2)
    sweeps.draw(left, numbers["by_dimension"], f"Batch size {numbers['batch_size']}")
    sweeps.draw(right, numbers["by_batch_size"], f"Dimension {numbers['dimension']}")
    return figure


RECIPE = PaperRecipe(
    "the SND by dimension and by batch size",
    {
        **sweeps.SND_SETTINGS,
        "dimensions": [2**n for n in range(1, 10)],
        "batch_size": 1024,
        "batch_sizes": [2**n for n in range(7, 13)],
        "dimension": 128,
    },
    measure,
    claims,
    draw,
)
