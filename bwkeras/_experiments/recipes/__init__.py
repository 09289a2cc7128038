"""The table of what `bwkeras reproduce` can run."""

from bwkeras._experiments.recipes import (
    convolutional,
    figure1,
    figure2,
    figure4,
    generators,
    mlp,
    stability,
    variance_shift,
)
from bwkeras._experiments.recipes.base import PaperRecipe

RECIPES: dict[str, PaperRecipe] = {
    "figure1": figure1.RECIPE,
    "figure2": figure2.RECIPE,
    "figure3": mlp.FIGURE3,
    "figure4": figure4.RECIPE,
    "figure5": mlp.FIGURE5,
    "figure6": mlp.FIGURE6,
    "figure7": convolutional.FIGURE7,
    "figure8": stability.FIGURE8,
    "figure9": stability.FIGURE9,
    "table2": convolutional.TABLE2,
    "table3": convolutional.TABLE3,
    "table4": stability.TABLE4,
    "table5": generators.TABLE5,
    "conditional": generators.CONDITIONAL,
    "variance-shift": variance_shift.RECIPE,
}
