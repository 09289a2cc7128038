"""The settings of every recipe that trains: at small scale, and what the paper's scale changes."""

from bwkeras._experiments.recipes.base import Json

_SMALL: Json = {"data": "fashion-mnist", "seeds": 3, "policy": "float32", "runs": "runs/trained"}
_PAPER: Json = {"policy": "auto"}
_CLASSIFIER: Json = {**_SMALL, "image_size": None, "steps": None}
_MLP: Json = {**_CLASSIFIER, "learning_rate": 1.0}
_CONVOLUTIONAL: Json = {**_CLASSIFIER, "batch_size": 128, "learning_rate": 0.1, "sgd_momentum": 0.9}
_RESNET: Json = {
    **_CONVOLUTIONAL,
    "epochs": 1,
    "weight_decay": 1e-4,
    "drops": [0.3, 0.6, 0.9],
    "image_size": 28,
    "augment": False,
    "streamed": False,
}
_IMAGENET: Json = {
    **_PAPER,
    "data": None,
    "streamed": True,
    "image_size": 224,
    "augment": True,
    "width": 64,
    "batch_size": 256,
    "epochs": 100,
    "itn_group_size": 256,
}
_GAN: Json = {
    **_SMALL,
    "data": "cifar10",
    "loss": "hinge",
    "batch_size": 64,
    "features": "classifier",
    "classifier_steps": 900,
    "score_samples": 5000,
}
_CIFAR_GAN: Json = {
    **_PAPER,
    "image_size": 32,
    "steps": 1000,
    "group_size": 64,
    "features": "inception",
    "score_samples": 50_000,
}

# Each is a pair: the small settings, and the paper's changes.
MLP = (
    {**_MLP, "width": 256, "batch_size": 1024, "epochs": 5, "group_size": 16},
    {**_PAPER, "data": "mnist", "epochs": 30},
)
ESTIMATION = (
    {
        **_MLP,
        "widths": [32, 64, 128],
        "batch_sizes": [64, 256],
        "epochs": 2,
        "steps": 200,
        "drops": [100 / 120],
        "drop_factor": 0.2,
    },
    {
        **_PAPER,
        "data": "mnist",
        "widths": [64, 128, 256, 512],
        "batch_sizes": [32, 64, 128, 256, 512, 1024],
        "epochs": 120,
        "steps": None,
    },
)
VGG = (
    {
        **_CONVOLUTIONAL,
        "data": "cifar10",
        "width": 8,
        "image_size": 16,
        "group_sizes": [16],
        "epochs": 4,
        "steps": 100,
        "drops": [0.5],
        "drop_factor": 0.2,
        "augment": True,
    },
    {
        **_PAPER,
        "width": 64,
        "image_size": 32,
        "batch_size": 256,
        "group_sizes": [16, 32, 64, 128, 256],
        "epochs": 120,
        "steps": None,
    },
)
RESNET18 = (
    {**_RESNET, "width": 8, "group_sizes": [8], "itn_group_size": 32},
    {**_IMAGENET, "group_sizes": [16, 64]},
)
RESNET50 = ({**_RESNET, "width": 8, "itn_group_size": 32, "steps": 300}, _IMAGENET)
STABILITY = (
    {
        **_GAN,
        "seeds": 1,
        "image_size": 16,
        "width": 32,
        "group_size": 8,
        "epochs": 2,
        "steps": 300,
        "learning_rates": [2e-4, 1e-3],
        "adams": [[0.0, 0.9, 1], [0.5, 0.999, 1]],
    },
    {
        **_CIFAR_GAN,
        "width": 256,
        "epochs": 100,
        "learning_rates": [1e-4, 2e-4, 1e-3],
        "adams": [[0.0, 0.9, 1], [0.5, 0.9, 5], [0.5, 0.999, 5], [0.5, 0.999, 1], [0.9, 0.999, 5]],
    },
)
LARGER_GANS = (
    {
        **_GAN,
        "image_size": 16,
        "learning_rate": 1e-3,
        "group_size": 8,
        "steps": 100,
        "dcgan_width": 64,
        "dcgan_epochs": 6,
        "resnet_width": 16,
        "resnet_epochs": 4,
        "resnet_n_dis": 1,
        "resnet_generator_batch_size": 64,
    },
    {
        **_CIFAR_GAN,
        "learning_rate": 2e-4,
        "dcgan_width": 512,
        "dcgan_epochs": 100,
        "resnet_width": 256,
        "resnet_epochs": 50,
        "resnet_n_dis": 5,
        "resnet_generator_batch_size": 128,
    },
)
CONDITIONAL = (
    {
        **_GAN,
        "seeds": 1,
        "image_size": 24,
        "learning_rate": 1e-3,
        "width": 64,
        "epochs": 3,
        "steps": 500,
    },
    {key: value for key, value in _CIFAR_GAN.items() if key != "group_size"}
    | {"learning_rate": 2e-4, "width": 512, "epochs": 100},
)
