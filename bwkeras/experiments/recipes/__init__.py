"""The table of what `bwkeras reproduce` can run."""

from bwkeras.experiments.recipes import figure1, figure2, figure4, variance_shift
from bwkeras.experiments.recipes.base import Recipe

RECIPES: dict[str, Recipe] = {
    "figure1": figure1.RECIPE,
    "figure2": figure2.RECIPE,
    "figure4": figure4.RECIPE,
    "variance-shift": variance_shift.RECIPE,
}
