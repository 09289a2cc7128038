"""The table of what `bwkeras reproduce` can run."""

from bwkeras._experiments.recipes import convolutional, gans, mlp, snd, variance_shift
from bwkeras._experiments.recipes.base import PaperRecipe

RECIPES: dict[str, PaperRecipe] = {
    "figure1": snd.FIGURE1,
    "figure2": snd.FIGURE2,
    "figure3": mlp.FIGURE3,
    "figure4": snd.FIGURE4,
    "figure5": mlp.FIGURE5,
    "figure6": mlp.FIGURE6,
    "figure7": convolutional.FIGURE7,
    "figure8": gans.FIGURE8,
    "figure9": gans.FIGURE9,
    "table2": convolutional.TABLE2,
    "table3": convolutional.TABLE3,
    "table4": gans.TABLE4,
    "table5": gans.TABLE5,
    "conditional": gans.CONDITIONAL,
    "variance-shift": variance_shift.RECIPE,
}
