"""The four passes. A program takes a run of samples and one group, or block, of features.

A batch is (leading, features, plane), and its samples are numbered across the outer two. Each
chunk of samples has sums of its own, which are joined in order, so every run gives the same bits.

An operand that is None is absent. ``WIDTH`` is the power of two that holds a group.
"""

from typing import TypeAlias

import triton
import triton.language as tl

# Triton would take `int` for a fixed type, and then not specialize a kernel on a length of 1.
Pointer: TypeAlias = tl.tensor
Length: TypeAlias = tl.tensor


@triton.jit
def _features(group: Length, size: Length, features: Length, WIDTH: tl.constexpr) -> tl.tensor:
    """A group's features, and which of them exist."""
    lanes = tl.arange(0, WIDTH)
    return group * size + lanes, (lanes < size) & (group * size + lanes < features)


@triton.jit
def _tile(
    tile: Length,
    columns: tl.tensor,
    samples: Length,
    features: Length,
    plane: Length,
    mask: Pointer,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """The offsets of some samples' features, which of the samples exist, and which are kept."""
    rows = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    starts = rows // plane * features * plane + rows % plane
    exists = rows < samples
    kept = exists
    if mask is not None:
        kept = tl.load(mask + rows, exists, 0) != 0
    return starts[:, None] + columns.to(tl.int64)[None, :] * plane, exists[:, None], kept[:, None]


@triton.jit
def _centered(
    x: Pointer,
    at: tl.tensor,
    kept: tl.tensor,
    pivot: Pointer,
    offset: Pointer,
    columns: tl.tensor,
    real: tl.tensor,
) -> tl.tensor:
    tile = tl.load(x + at, kept & real[None, :], 0).to(tl.float32)
    if pivot is not None:
        tile -= tl.load(pivot + columns, real, 0)[None, :]
    if offset is not None:
        tile -= tl.load(offset + columns, real, 0)[None, :]
    return tl.where(kept, tile, 0)


@triton.jit
def _first_sample(
    x: Pointer, first: Pointer, columns: tl.tensor, real: tl.tensor, features: Length, plane: Length
) -> tl.tensor:
    """The first kept sample. Subtracting it removes a large mean, and zeroes a constant."""
    at = columns.to(tl.int64) * plane
    if first is not None:
        row = tl.load(first)
        at += row // plane * features * plane + row % plane
    return tl.load(x + at, real, 0).to(tl.float32)


@triton.jit
def _matrix(
    stack: Pointer, rows: tl.tensor, columns: tl.tensor, real: tl.tensor, size: Length
) -> tl.tensor:
    """Entries of the block-diagonal matrix that a stack stands for."""
    within = real[:, None] & real[None, :] & (rows // size == columns // size)
    return tl.load(stack + rows * size + columns % size, within, 0)


@triton.jit
def _write_sums(
    vectors: Pointer, matrices: Pointer, vector: tl.tensor, matrix: tl.tensor, WIDTH: tl.constexpr
) -> None:
    lanes = tl.arange(0, WIDTH)
    at = tl.program_id(0).to(tl.int64) * WIDTH + lanes
    tl.store(vectors + at, vector)
    tl.store(matrices + at[:, None] * WIDTH + lanes[None, :], matrix)


@triton.jit
def measure(
    x: Pointer,
    mask: Pointer,
    first: Pointer,
    counts: Pointer,
    means: Pointer,
    matrices: Pointer,
    samples: Length,
    features: Length,
    plane: Length,
    size: Length,
    groups: Length,
    tiles: Length,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Each chunk's count, its mean less the first sample, and ``xcᵀ xc`` around that mean."""
    chunk, group = tl.program_id(0) // groups, tl.program_id(0) % groups
    columns, real = _features(group, size, features, WIDTH)
    pivot = _first_sample(x, first, columns, real, features, plane)
    count = tl.zeros((1,), tl.float32)
    mean, outer = tl.zeros((WIDTH,), tl.float32), tl.zeros((WIDTH, WIDTH), tl.float32)
    for step in range(tiles):
        at, _, kept = _tile(chunk * tiles + step, columns, samples, features, plane, mask, ROWS)
        tile = tl.where(kept, _centered(x, at, kept, None, None, columns, real) - pivot[None, :], 0)
        # Centre the tile on its own mean, and join it to the rest as Chan, Golub and LeVeque do.
        added = tl.sum(kept.to(tl.float32), 0)
        own = tl.sum(tile, 0) / tl.maximum(added, 1)
        tile = tl.where(kept, tile - own[None, :], 0)
        apart, share = own - mean, added / tl.maximum(count + added, 1)
        outer += (count * share * apart)[:, None] * apart[None, :]
        outer = tl.dot(tl.trans(tile), tile, outer, input_precision=PRECISION)
        mean += share * apart
        count += added
    tl.store(counts + tl.program_id(0) + tl.arange(0, 1), count)
    _write_sums(means, matrices, mean, outer, WIDTH)


@triton.jit
def join_moments(
    x: Pointer,
    first: Pointer,
    counts: Pointer,
    means: Pointer,
    matrices: Pointer,
    count: Pointer,
    pivot: Pointer,
    offset: Pointer,
    covariance: Pointer,
    features: Length,
    plane: Length,
    size: Length,
    groups: Length,
    chunks: Length,
    WIDTH: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """One row of one group's covariance, from all the chunks."""
    group, row = tl.program_id(0) // size, tl.program_id(0) % size
    columns, real = _features(group, size, features, WIDTH)
    lanes, parts = tl.arange(0, WIDTH), tl.arange(0, CHUNKS)
    used, places = (parts < chunks)[:, None], (parts.to(tl.int64) * groups + group)[:, None]
    weights = tl.load(counts + places, used, 0)
    own = tl.load(means + places * WIDTH + lanes[None, :], used, 0)
    total = tl.sum(weights)
    mean = tl.sum(weights / tl.maximum(total, 1) * own, 0)
    apart = own - mean[None, :]
    of_row = tl.sum(tl.where(lanes[None, :] == row, apart, 0), 1)[:, None]
    sums = tl.load(matrices + (places * WIDTH + row) * WIDTH + lanes[None, :], used, 0)
    values = tl.sum(sums + weights * (of_row * apart), 0) / tl.maximum(total, 1)
    tl.store(covariance + tl.program_id(0) * size + lanes, values, lanes < size)
    if row == 0:
        sample = tl.where(total > 0, _first_sample(x, first, columns, real, features, plane), 0)
        tl.store(pivot + columns, sample + mean, real)
        tl.store(offset + columns, (sample - (sample + mean)) + mean, real)
        tl.store(count, total, group == 0)


@triton.jit
def reduce(
    x: Pointer,
    mask: Pointer,
    pivot: Pointer,
    offset: Pointer,
    dy: Pointer,
    totals: Pointer,
    matrices: Pointer,
    samples: Length,
    features: Length,
    plane: Length,
    size: Length,
    groups: Length,
    tiles: Length,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Each chunk's sum of dy, and its ``dyᵀ xc``."""
    chunk, group = tl.program_id(0) // groups, tl.program_id(0) % groups
    columns, real = _features(group, size, features, WIDTH)
    total, outer = tl.zeros((WIDTH,), tl.float32), tl.zeros((WIDTH, WIDTH), tl.float32)
    for step in range(tiles):
        at, _, kept = _tile(chunk * tiles + step, columns, samples, features, plane, mask, ROWS)
        upstream = _centered(dy, at, kept, None, None, columns, real)
        tile = _centered(x, at, kept, pivot, offset, columns, real)
        outer = tl.dot(tl.trans(upstream), tile, outer, input_precision=PRECISION)
        total += tl.sum(upstream, 0)
    _write_sums(totals, matrices, total, outer, WIDTH)


@triton.jit
def join_sums(
    totals: Pointer,
    matrices: Pointer,
    total: Pointer,
    outer: Pointer,
    features: Length,
    size: Length,
    groups: Length,
    chunks: Length,
    WIDTH: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """One row of one block's ``dyᵀ xc``, from all the chunks."""
    group, row = tl.program_id(0) // size, tl.program_id(0) % size
    lanes, parts = tl.arange(0, WIDTH), tl.arange(0, CHUNKS)
    used, places = (parts < chunks)[:, None], (parts.to(tl.int64) * groups + group)[:, None]
    sums = tl.load(matrices + (places * WIDTH + row) * WIDTH + lanes[None, :], used, 0)
    tl.store(outer + tl.program_id(0) * size + lanes, tl.sum(sums, 0), lanes < size)
    if row == 0:
        columns, real = _features(group, size, features, WIDTH)
        tl.store(
            total + columns,
            tl.sum(tl.load(totals + places * WIDTH + lanes[None, :], used, 0), 0),
            real,
        )


@triton.jit
def affine(
    x: Pointer,
    mask: Pointer,
    pivot: Pointer,
    offset: Pointer,
    dy: Pointer,
    matrices: Pointer,
    d_covariance: Pointer,
    bias: Pointer,
    y: Pointer,
    samples: Length,
    features: Length,
    plane: Length,
    size: Length,
    groups: Length,
    tiles: Length,
    group_size: Length,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """``apply``, or with a dy ``input_gradient``."""
    chunk, group = tl.program_id(0) // groups, tl.program_id(0) % groups
    columns, real = _features(group, size, features, WIDTH)
    down, across = columns[:, None], columns[None, :]
    if dy is None:
        of_x = _matrix(matrices, across, down, real, size)
    else:
        of_x = _matrix(d_covariance, down, across, real, group_size)
        of_dy = _matrix(matrices, down, across, real, size)
    shift = tl.zeros((ROWS, WIDTH), tl.float32)
    if bias is not None:
        shift += tl.load(bias + columns, real, 0)[None, :]
    for step in range(tiles):
        at, exists, kept = _tile(
            chunk * tiles + step, columns, samples, features, plane, mask, ROWS
        )
        tile = _centered(x, at, kept, pivot, offset, columns, real)
        result = tl.dot(tile, of_x, shift, input_precision=PRECISION)
        if dy is not None:
            upstream = _centered(dy, at, kept, None, None, columns, real)
            result = tl.where(kept, tl.dot(upstream, of_dy, result, input_precision=PRECISION), 0)
        tl.store(y + at, result.to(y.dtype.element_ty), exists & real[None, :])
