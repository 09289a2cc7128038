"""What bwkeras may use of bwref besides its public names. It can change in any release."""

# ruff: noqa: F401

from bwref._analysis.diversity import extended
from bwref._analysis.scores import frechet_distance, inception_score
from bwref._analysis.spectrum import eigenvalues
from bwref._arrays.checks import (
    MAX_ENTRIES,
    check_axis,
    check_choice,
    check_count,
    check_number,
    listing,
    refuse,
)
from bwref._arrays.groups import Groups
from bwref._arrays.inputs import as_array, require_finite
from bwref._arrays.labels import as_batches, holds_batches, is_labelled, without_labels
from bwref._arrays.namespaces import Array, Namespace, has_tf32, namespace_of
from bwref._arrays.namespaces.base import is_dtensor
from bwref._arrays.replicas import Replicas, torch_replicas
from bwref._batch import step, stored
from bwref._batch.recovery import RECOVERIES, scaling_weight, weight_shape
from bwref._batch.running import (
    MovingAverage,
    RememberedWhitening,
    State,
    estimated_whitening,
    state_from,
)
from bwref._batch.settings import (
    DEFAULT_GROUP_SIZE,
    DEFAULT_METHOD,
    Settings,
    checked_once,
    few_samples_for_layer,
    few_samples_message,
    static_samples,
    too_few_samples,
)
from bwref._batch.steering import steering_shape
from bwref._files import replacing
from bwref._fitted.axes import Layout, check_axes
from bwref._fitted.fixed_shape import Form
from bwref._fitted.options import Options
from bwref._fitted.patches import Patches, check_pair
from bwref._fitted.sources import is_array
from bwref._fitted.transform import check_transform
from bwref._matrices.methods import METHODS, canonical_name
from bwref._naming import publish_functions, published_as
from bwref._tools import (
    adapter,
    checking,
    choosing,
    comparison,
    converting,
    diagnosis,
    pooling,
    tables,
    views,
)
from bwref._tools.affine import (
    Affine,
    Convolution,
    gets_weights_back,
    kernel_gain,
    mixing_once_trained,
    split_into,
    warn_of_growth,
    weights_of,
)
from bwref._tools.comparison import Best, Run
from bwref._tools.diagnosis import Candidate, LayerReport, Suggestion
from bwref._variants import group, instance, switchable
from bwref._variants.examples import apply_per_example
