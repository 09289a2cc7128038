"""Figure 7 and Tables 2 and 3: VGG and the ResNets."""

import re
from itertools import product

import numpy as np
from matplotlib.figure import Figure

from bwkeras._experiments.recipes import scales, trained
from bwkeras._experiments.recipes.base import Claim, Json, Table
from bwkeras._experiments.recipes.style import draw_points, panels, training_curves
from bwkeras._experiments.recipes.verdicts import Values
from bwkeras._experiments.training.norms import title

_DECOMPOSING = ("pca", "zca", "cd")
_ACCURACY = "test_accuracy"
# Top-1 accuracy on ImageNet, by Σ and by G. The paper could not train what is missing.
_TABLE2 = {
    "Baseline": "70.31", "PCA A": "70.01, 59.93", "ZCA A": "70.62, 70.58",
    "CD A": "70.55, 70.46", "CD B": "70.89, 70.80", "CD C": "68.56, 68.15",
    "ItN A": "70.63, 70.62", "ItN B": "71.33, 71.14", "ItN C": "71.62, 71.26",
}  # fmt: skip
_TABLE3 = {"Baseline": (76.20, 76.62), "ItN B": (77.18, 77.68), "ItN C": (77.28, 77.92)}
_SCHEDULES = ("step", "cosine")


def _vgg_plan(settings: Json) -> trained.Plan:
    groups = [*(f"-{size}" for size in sorted(settings["group_sizes"])), ""]
    norms = ["bn", "itn", *(method + group for method, group in product(_DECOMPOSING, groups))]
    return {title(norm): {"model": "vgg", "norm": norm} for norm in norms}


def _vgg_claims(numbers: Json) -> list[Claim]:
    labels = list(numbers["runs"])
    pca, zca, cd = ([name for name in labels if name.startswith(title(m))] for m in _DECOMPOSING)
    errors = [np.mean(trained.values(numbers, label, "train_error")) for label in pca]
    drops = [
        100 * run["epochs"][0]["train_error"] - error
        for label, error in zip(pca, errors, strict=True)
        for run in numbers["runs"][label]
        if not np.isnan(error)
    ]
    rivals = [label for label in labels if label != "ItN"]
    return [
        Claim(
            "PCA fails: after the first epoch it gains less than 5 points, or it diverges",
            all(drop < 5 for drop in drops),
            ", ".join(
                f"{label} diverged" if np.isnan(error) else f"{label} ends at {error:.1f}%"
                for label, error in zip(pca, errors, strict=True)
            ),
        ),
        trained.unstable("ZCA in wide groups is numerically unstable", numbers, zca[1:]),
        trained.better(
            "CD trains worse in full than in groups", numbers, trained.CURVE, [(cd[0], "CD")]
        ),
        trained.better("ItN trains best", numbers, trained.CURVE, product(["ItN"], rivals)),
    ]


def _resnet18_plan(settings: Json) -> trained.Plan:
    norms = [f"{method}-{size}" for method, size in product(_DECOMPOSING, settings["group_sizes"])]
    plan = {"Baseline": {"norm": "bn"}}
    for norm, placement in product([*norms, f"itn-{settings['itn_group_size']}"], "ABC"):
        plan[f"{title(norm)} {placement}"] = {"norm": norm, "placement": placement}
    return {label: {"model": "resnet18", **run} for label, run in plan.items()}


def _best_groups(numbers: Json) -> Json:
    """As in the paper, each method and placement is shown at its better group size."""

    def without_group_size(label: str) -> str:
        return re.sub(r"-\d+", "", label)

    return trained.best_of(numbers, without_group_size, _ACCURACY)


def _resnet18_claims(numbers: Json) -> list[Claim]:
    best = _best_groups(numbers)
    pairs = {
        "At A, every method but PCA beats the baseline": [
            *product(["ZCA A", "CD A", "ItN A"], ["Baseline"]),
            ("Baseline", "PCA A"),
        ],
        "At A, ZCA and ItN beat CD": [("ZCA A", "CD A"), ("ItN A", "CD A")],
        "CD is worse at C than at B": [("CD B", "CD C")],
        "ItN gains from A to B, and from B to C": [("ItN B", "ItN A"), ("ItN C", "ItN B")],
    }
    spectral = [name for name in numbers["runs"] if name[:3] in ("PCA", "ZCA") and name[-1] != "A"]
    return [
        *(trained.better(claim, best, _ACCURACY, each) for claim, each in pairs.items()),
        trained.unstable("At B and C, ZCA and PCA are numerically unstable", numbers, spectral),
        trained.covariance_wins("Σ is better than G everywhere", best, list(best["runs"])[1:]),
    ]


def _by_g(numbers: Json, label: str) -> Values:
    return [] if label == "Baseline" else trained.values(numbers, label, f"{_ACCURACY}_by_g")


def _resnet18_table(numbers: Json) -> Table:
    best = _best_groups(numbers)
    rows = [["network", "accuracy by Σ", "by G", "the paper's on ImageNet, by Σ and G"]]
    for label in best["runs"]:
        by_g = _by_g(best, label)
        ours = [
            trained.shown(trained.values(best, label, _ACCURACY)),
            trained.shown(by_g) if by_g else "",
        ]
        rows.append([label, *ours, _TABLE2.get(label, "unstable")])
    return rows


def _draw_resnet18(numbers: Json) -> Figure:
    best, (figure, row) = _best_groups(numbers), panels(2, width_ratios=(10, 4))
    pca = [label for label in best["runs"] if label.startswith("PCA")]
    for axes, labels in zip(row, ([x for x in best["runs"] if x not in pca], pca), strict=True):
        series = {
            "Σ": [trained.values(best, label, _ACCURACY) for label in labels],
            "G": [_by_g(best, label) for label in labels],
        }
        draw_points(axes, labels, series, ylabel="Test accuracy (%)")
    figure.suptitle("ResNet-18, by method and placement")
    return figure


def _resnet50_plan(settings: Json) -> trained.Plan:
    itn = {"norm": f"itn-{settings['itn_group_size']}"}
    networks = [{"norm": "bn"}, {**itn, "placement": "B"}, {**itn, "placement": "C"}]
    return {
        f"{name}, {schedule}": {"model": "resnet50", "schedule": schedule, **run}
        for schedule in _SCHEDULES
        for name, run in zip(_TABLE3, networks, strict=True)
    }


def _resnet50_claims(numbers: Json) -> list[Claim]:
    claims = []
    for schedule in _SCHEDULES:
        baseline, b, c = (f"{name}, {schedule}" for name in _TABLE3)
        pairs = {"ItN beats the baseline": [(b, baseline), (c, baseline)], "C beats B": [(c, b)]}
        claims += [
            trained.better(f"With {schedule} decay, {claim}", numbers, _ACCURACY, each)
            for claim, each in pairs.items()
        ]
    return claims


def _resnet50_table(numbers: Json) -> Table:
    rows = [["network", "step decay", "cosine decay", "the paper's on ImageNet"]]
    for name, papers in _TABLE3.items():
        ours = (trained.values(numbers, f"{name}, {each}", _ACCURACY) for each in _SCHEDULES)
        rows.append([name, *map(trained.shown, ours), "{:.2f}, {:.2f}".format(*papers)])
    return rows


def _draw_resnet50(numbers: Json) -> Figure:
    figure, row = panels(2, sharey=True)
    for axes, schedule in zip(row, _SCHEDULES, strict=True):
        columns = [trained.values(numbers, f"{name}, {schedule}", _ACCURACY) for name in _TABLE3]
        names = {"title": f"ResNet-50, {schedule} decay", "ylabel": "Test accuracy (%)"}
        draw_points(axes, list(_TABLE3), {"Σ": columns}, **names)
    return figure


FIGURE7 = trained.recipe(
    "VGG by method and group size",
    scales.VGG,
    _vgg_plan,
    _vgg_claims,
    lambda numbers: training_curves(numbers["runs"]),
    trained.final_table,
)
TABLE2 = trained.recipe(
    "ResNet-18 by method, placement and estimate",
    scales.RESNET18,
    _resnet18_plan,
    _resnet18_claims,
    _draw_resnet18,
    _resnet18_table,
)
TABLE3 = trained.recipe(
    "ResNet-50 with ItN, under two schedules",
    scales.RESNET50,
    _resnet50_plan,
    _resnet50_claims,
    _draw_resnet50,
    _resnet50_table,
)
