"""Whether a layer's variables and a mask fit the batch."""

from bwref._arrays.checks import refuse
from bwref._arrays.groups import Groups
from bwref._arrays.namespaces import Array
from bwref._batch.running import State, SteeredState
from bwref._batch.settings import Settings
from bwref._batch.steering import steering_shape


def check_variables(
    groups: Groups, weight: Array | None, bias: Array | None, state: State | None = None
) -> None:
    """Refuse what has been swapped for another shape, as by pruning."""
    vector = (groups.features,)
    rank = 1 if weight is None else len(weight.shape)
    needed = {
        "weight": (weight, {2: vector * 2, 3: groups.shape}.get(rank, vector)),
        "bias": (bias, vector),
    }
    if state:
        needed |= {"mean": (state.mean, vector), "matrix": (state.matrix, groups.shape)}
    if isinstance(state, SteeredState):
        needed["steering"] = (state.steering, steering_shape(groups.features))
    for name, (array, shape) in needed.items():
        if array is not None and tuple(map(int, array.shape)) != shape:
            raise refuse(f"{name}.shape", tuple(array.shape), f"{shape}, to fit the input")


def check_mask(settings: Settings, x: Array, mask: Array | None) -> None:
    if mask is None:
        return
    positions, shape = list(x.shape), tuple(mask.shape)
    del positions[settings.axis]
    clash = any(
        isinstance(have, int) and isinstance(need, int) and have not in (1, need)
        for have, need in zip(shape, positions, strict=False)
    )
    if clash or len(shape) > len(positions):
        allowed = f"{tuple(positions)}, the input's without axis {settings.axis}, or its first axes"
        raise refuse("mask.shape", shape, allowed)
