// Moving a few samples between a batch and a tile that stays in the cache.
//
// A tile has a row for each sample, in either memory format. Its columns are slabs side by side,
// each a whole number of groups and padded with zeros to whole vectors.
#pragma once

#include <memory>
#include <type_traits>

#include "vectors.h"

constexpr Index PANEL_COLUMNS = 256;

// A batch is (leading, features, trailing), and its samples are numbered across the outer two.
struct Shape {
  Index leading, features, trailing;
  Index samples() const { return leading * trailing; }
};

// Consecutive slabs that share a tile.
struct Panel {
  Index first, last;   // slabs
  Index begin, end;    // features
  Index width, pitch;  // of a slab: in features, and in the tile's columns
  Index columns() const { return (last - first) * pitch; }
  // An odd number of cache lines, so that a column does not crowd into a few of the cache's sets.
  Index stride() const { return round_up(columns(), 32) + 16; }

  // Calls `f(feature, column, count)` for each run of features that the tile keeps together.
  template <class F>
  void each_run(F f) const {
    if (width == pitch) return f(begin, Index{0}, end - begin);
    for (Index i = begin, j = 0; i < end; i += width, j += pitch) f(i, j, std::min(width, end - i));
  }
};

struct Slabs {
  Index features, size;  // of a group
  Index width, pitch, count, per_panel;

  Slabs(Index features, Index size) : features(features), size(size) {
    // Small groups share a slab, since a narrower product would take as long.
    width = std::min(features, size * std::max<Index>(1, 16 / size));
    pitch = round_up(width, PADDING);
    count = parts(features, width);
    per_panel = parts(count, parts(count, std::max<Index>(1, PANEL_COLUMNS / pitch)));
  }
  Index panels() const { return parts(count, per_panel); }
  Index width_of(Index slab) const { return std::min(width, features - slab * width); }
  Panel panel(Index i) const {
    Index first = i * per_panel, last = std::min(count, first + per_panel);
    return {first, last, first * width, std::min(features, last * width), width, pitch};
  }
};

// Floats that start on a cache line, and have no values yet.
class Buffer {
 public:
  explicit Buffer(Index size) : memory_(new float[size + 16]) {}
  float* get() const {
    return memory_.get() + (-reinterpret_cast<std::uintptr_t>(memory_.get()) % 64) / 4;
  }
  float* zeroed(Index size) const { return std::fill_n(get(), size, 0.f), get(); }

 private:
  std::unique_ptr<float[]> memory_;
};

// A value for each feature, or zeros if there are none, laid out as a tile's row.
inline void spread(const float* values, const Panel& panel, float* row) {
  std::fill_n(row, panel.columns(), 0.f);
  if (values)
    panel.each_run([&](Index i, Index j, Index n) { std::copy_n(values + i, n, row + j); });
}

// Calls `f(offset, row, count)` for each run of the samples that lies together in a plane.
template <class F>
inline void each_stretch(const Shape& shape, Index sample, Index rows, F f) {
  for (Index r = 0, count; r < rows; r += count) {
    Index example = (sample + r) / shape.trailing, position = (sample + r) % shape.trailing;
    count = std::min(rows - r, shape.trailing - position);
    f(example * shape.features * shape.trailing + position, r, count);
  }
}

// `to[j][i] = from[i][j]`, for `rows` by `columns` of `from`. Whole squares of the vectors V go
// first, and then the edges in smaller ones.
template <class V = Vector>
inline void copy_transposed(const float* from, Index from_stride, float* to, Index to_stride,
                            Index rows, Index columns) {
  constexpr Index N = sizeof(V) / sizeof(float);
  const Index whole_rows = rows / N * N, whole_columns = columns / N * N;
  for (Index i = 0; i < whole_rows; i += N)
    for (Index j = 0; j < whole_columns; j += N) {
      V square[N];
#pragma GCC unroll 16
      for (int k = 0; k < N; k++) square[k] = load<V>(from + (i + k) * from_stride + j);
      if constexpr (N > 1) transpose(square);
#pragma GCC unroll 16
      for (int k = 0; k < N; k++) store(to + (j + k) * to_stride + i, square[k]);
    }
  if constexpr (N > 1) {
    using Smaller = std::conditional_t<(N > 4), Quad, float>;
    if (whole_columns < columns)
      copy_transposed<Smaller>(from + whole_columns, from_stride, to + whole_columns * to_stride,
                               to_stride, whole_rows, columns - whole_columns);
    if (whole_rows < rows)
      copy_transposed<Smaller>(from + whole_rows * from_stride, from_stride, to + whole_rows,
                               to_stride, rows - whole_rows, columns);
  }
}

// What is taken from each sample: a pivot and then an offset, as a tile's rows. Either may be null.
struct Center {
  const float *pivot = nullptr, *offset = nullptr;
};

template <int STEPS>
inline void copy_centered(const float* from, float* to, const Center& center, Index column,
                          Index count) {
  auto one = [&](auto zero, Index j) {
    auto v = load<decltype(zero)>(from + j);
    if (STEPS > 0) v -= load<decltype(zero)>(center.pivot + column + j);
    if (STEPS > 1) v -= load<decltype(zero)>(center.offset + column + j);
    store(to + column + j, v);
  };
  Index j = 0;
#pragma GCC unroll 4
  for (; j + LANES <= count; j += LANES) one(Vector{}, j);
  for (; j < count; j++) one(0.f, j);
}

// Fills the features' columns of `rows` rows. A sample that the mask leaves out becomes zeros.
template <int STEPS>
void gather(const float* x, const Shape& shape, const bool* mask, const Center& center,
            const Panel& panel, Index sample, Index rows, float* tile) {
  const Index stride = panel.stride(), plane = shape.trailing;
  panel.each_run([&](Index i, Index j, Index count) {
    if (plane == 1) {
      for (Index r = 0; r < rows; r++)
        copy_centered<STEPS>(x + (sample + r) * shape.features + i, tile + r * stride, center, j,
                             count);
      return;
    }
    each_stretch(shape, sample, rows, [&](Index at, Index r, Index length) {
      copy_transposed(x + at + i * plane, plane, tile + r * stride + j, stride, count, length);
    });
    for (Index r = 0; STEPS && r < rows; r++)
      copy_centered<STEPS>(tile + r * stride + j, tile + r * stride, center, j, count);
  });
  for (Index r = 0; mask && r < rows; r++)
    if (!mask[sample + r]) std::fill_n(tile + r * stride, panel.columns(), 0.f);
}

// Undoes `gather`, with no centre and no mask.
inline void scatter(const float* tile, const Panel& panel, Index sample, Index rows,
                    const Shape& shape, float* y) {
  const Index stride = panel.stride(), plane = shape.trailing;
  panel.each_run([&](Index i, Index j, Index count) {
    if (plane == 1) {
      for (Index r = 0; r < rows; r++)
        copy_centered<0>(tile + r * stride + j, y + (sample + r) * shape.features + i, {}, 0,
                         count);
      return;
    }
    each_stretch(shape, sample, rows, [&](Index at, Index r, Index length) {
      for (Index k = 0; k < count; k += 4)
        copy_transposed(tile + r * stride + j + k, stride, y + at + (i + k) * plane, plane, length,
                        std::min<Index>(4, count - k));
    });
  });
}

// Asks for the next tile's memory a little at a time, so that it arrives during the products.
class Lookahead {
 public:
  // For the samples from `sample` on, of up to three batches, over about `steps` calls of `step`.
  Lookahead(const float* a, const float* b, const float* c, const Shape& shape, const Panel& panel,
            Index sample, Index rows, Index steps)
      : batches_{a, b, c} {
    const Index features = panel.end - panel.begin, plane = shape.trailing;
    if (rows <= 0) return;
    start_ = (sample / plane * shape.features + panel.begin) * plane + sample % plane;
    if (plane == 1) {
      runs_ = rows, length_ = features, stride_ = shape.features;
    } else if (plane <= rows) {
      start_ -= sample % plane;
      runs_ = rows / plane, length_ = features * plane, stride_ = shape.features * plane;
    } else {
      runs_ = features, length_ = std::min(rows, plane - sample % plane), stride_ = plane;
    }
    if (length_ == stride_) length_ *= runs_, runs_ = 1;
    lines_ = parts(runs_ * parts(length_, 16), std::max<Index>(1, steps));
  }

  void step() {
    for (Index lines = lines_; lines > 0 && runs_;) {
      const Index end = std::min(length_, done_ + 16 * lines);
      for (const float* batch : batches_)
        for (Index j = done_; batch && j < end; j += 16) __builtin_prefetch(batch + start_ + j);
      lines -= parts(end - done_, 16), done_ = end;
      if (end == length_) done_ = 0, start_ += stride_, runs_--;
    }
  }

 private:
  const float* batches_[3];
  Index start_ = 0, runs_ = 0, length_ = 0, stride_ = 0, lines_ = 0, done_ = 0;
};
