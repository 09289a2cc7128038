"""What the experiments offer, by name. It imports nothing, so that `--help` can list it at once."""

DATA_SETS = ("digits", "mnist", "fashion-mnist", "cifar10", "cifar100")
DEFAULT_IMAGE_SIDE = 64

WIDTHS = {"mlp": 256, "vgg": 64, "resnet18": 64, "resnet50": 64}
"""The classifiers, with the paper's widths."""

DEFAULT_NORMS = ("bn", "zca-16", "cd-16", "itn-64")
DEFAULT_EPOCHS = 10

RECIPE_NAMES = (
    *(f"figure{number}" for number in range(1, 10)),
    *("table2", "table3", "table4", "table5", "conditional", "variance-shift"),
)

FEATURE_NOTES = {
    "classifier": "Scored by a small classifier of this data: not comparable with the paper",
    "inception": "Scored by Keras's InceptionV3",
}
"""The networks that can score a GAN, and what to say beside their scores."""
