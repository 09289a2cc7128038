"""The network by whose features a GAN's samples are scored."""

from pathlib import Path

import keras
from keras import layers

from bwkeras import scores
from bwkeras._experiments.errors import UserError
from bwkeras._experiments.files import Json
from bwkeras._experiments.training import sgd
from bwkeras._experiments.training.norms import NormSpec
from bwkeras._experiments.training.runs.workspace import BACKUPS, MODEL, Workspace, save_model
from bwkeras.models._parts import CHANNELS_LAST, Parts


def network(workspace: Workspace, settings: Json) -> keras.Model:
    """A model from images in [−1, 1] to features and class probabilities."""
    if settings["features"] == "classifier":
        return _classifier(workspace, settings)
    try:
        return scores.inception_v3(workspace.feed.shape[-1])
    except Exception as error:  # Keras reports a failed download as a bare Exception.
        raise UserError(
            f"could not load InceptionV3 ({error}); check the connection, or pass "
            "--features classifier for scores that are not comparable with the paper's"
        ) from error


def _classifier(workspace: Workspace, settings: Json) -> keras.Model:
    feed, steps = workspace.feed, settings["classifier_steps"]
    batch_size = sgd.default_batch_size(feed.size, 128)
    epochs = -(-steps // (feed.size // batch_size))
    regimen = sgd.Regimen(epochs, batch_size, 0.05, 0, 0.9, schedule="cosine", steps=steps)

    def train(folder: Path) -> Json:
        parts, inputs = Parts(0), keras.Input(feed.shape)
        x = scaled = feed.scaling()(inputs)
        for filters, strides in ((16, 1), (32, 2), (64, 2)):
            x = layers.ReLU()(NormSpec.parse("bn").layer()(parts.convolve(x, filters, 3, strides)))
        x = layers.Flatten(**CHANNELS_LAST)(x)
        features = parts.dense(x.shape[-1], 128, activation="relu")(x)
        logits = parts.logits(128, feed.num_classes)(features)
        model = keras.Model(inputs, logits)
        history = sgd.train(model, feed, regimen, "feature classifier", folder / BACKUPS)
        save_model(keras.Model(scaled, [features, layers.Softmax()(logits)]), folder)
        return vars(history)

    result = workspace.result("features", {**vars(regimen), "shape": feed.shape}, train)
    if result["diverged_in_epoch"]:
        raise UserError("the feature classifier diverged on this data: pass --features inception")
    return keras.saving.load_model(Path(result["folder"], MODEL))
