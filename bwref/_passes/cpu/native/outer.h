// The two passes that sum over the samples: `measure` and `reduce`.
//
// The samples are cut into chunks by the shape alone. Each chunk is summed in float32, and the
// chunks are joined in order in float64, so every run gives the same bits on any number of threads.
#pragma once

#include <cmath>
#include <vector>

#include "threads.h"
#include "tiles.h"

constexpr Index OUTER_ROWS = 64;

// `sums += aᵀ b` for one slab of two tiles. If they are one tile, only up to the diagonal.
inline void add_outer(const float* a, const float* b, Index stride, Index rows, Index width,
                      Index pitch, float* sums, Lookahead& ahead) {
  for (Index band = 0; band < width; band += BAND) {
    const Index vectors = parts(a == b ? std::min(band + BAND, width) : width, LANES);
    for (Index v = 0, n; v < vectors; v += n) {
      with_block(n = next_vectors(vectors - v), [&](auto zeros) {
        for (Index i = band; i < band + BAND; i += rows_of(zeros)) {
          auto block = zeros;
          ahead.step();
          block.add_product(a + i, 1, stride, b + v * LANES, stride, rows);
          float* to = sums + i * pitch + v * LANES;
          block.each([&](Vector& sum, int r, int j) {
            store(to + r * pitch + j, load(to + r * pitch + j) + sum);
          });
        }
      });
    }
  }
}

// `sums +=` the sum over the rows of a.
inline void add_columns(const float* a, const Panel& panel, Index rows, float* sums) {
  const Index stride = panel.stride();
  for (Index j = 0; j < panel.columns(); j += LANES) {
    auto term = [&](Index r) { return load(a + r * stride + j); };
    Vector four[4] = {};
    Index r = 0;
    for (; r + 4 <= rows; r += 4)
      for (int k = 0; k < 4; k++) four[k] += term(r + k);
    for (; r < rows; r++) four[0] += term(r);
    store(sums + j, load(sums + j) + ((four[0] + four[1]) + (four[2] + four[3])));
  }
}

// Each chunk's sums: a vector and a matrix for every slab.
class Chunks {
 public:
  Chunks(const Shape& shape, Index size)
      : slabs(shape.features, size),
        // Long enough that their sums are small beside the batch, and that joining them is quick.
        rows(round_up(std::max({Index{512}, 32 * size, shape.samples() / 64}), OUTER_ROWS)),
        count(parts(shape.samples(), rows)),
        samples_(shape.samples()),
        entries_(slabs.pitch * slabs.pitch),
        vectors_(count * slabs.count * slabs.pitch),
        matrices_(count * slabs.count * entries_) {}

  const Slabs slabs;
  const Index rows, count;

  float* vector(Index chunk, Index slab) const {
    return vectors_.get() + (chunk * slabs.count + slab) * slabs.pitch;
  }
  float* matrix(Index chunk, Index slab) const {
    return matrices_.get() + (chunk * slabs.count + slab) * entries_;
  }

  // Runs `task(chunk, panel, first sample, end)` for each, on sums that start from zero.
  template <class F>
  void fill(const Threads& threads, F task) const {
    const Index panels = slabs.panels();
    threads.run(count * panels, samples_ * slabs.features * slabs.pitch, [&](Index i) {
      const Index chunk = i / panels;
      const Panel panel = slabs.panel(i % panels);
      std::fill_n(vector(chunk, panel.first), panel.columns(), 0.f);
      std::fill_n(matrix(chunk, panel.first), (panel.last - panel.first) * entries_, 0.f);
      task(chunk, panel, chunk * rows, std::min(samples_, (chunk + 1) * rows));
    });
  }

  void add(Index chunk, const Panel& panel, const float* a, const float* b, Index tile_rows,
           Lookahead& ahead) const {
    for (Index slab = panel.first, j = 0; slab < panel.last; slab++, j += slabs.pitch)
      add_outer(a + j, b + j, panel.stride(), tile_rows, slabs.width_of(slab), slabs.pitch,
                matrix(chunk, slab), ahead);
  }

  // About how many blocks `add` computes.
  Index steps(const Panel& panel) const {
    return panel.columns() / 4 * parts(slabs.pitch / LANES, MAX_VECTORS);
  }

  // Where a group's sums are: its slab, its first column in that, and its number of features.
  struct Place {
    Index slab, column, width;
  };

  // Runs `task(group, place)` for each group.
  template <class F>
  void join(const Threads& threads, F task) const {
    const Index size = slabs.size;
    threads.run(slabs.count, 16 * (count + 2) * slabs.features * size, [&](Index slab) {
      for (Index j = 0, width = slabs.width_of(slab); j < width; j += size)
        task((slab * slabs.width + j) / size, Place{slab, j, std::min(size, width - j)});
    });
  }

  // Row i of a group's matrix.
  const float* row(Index chunk, const Place& at, Index i) const {
    return matrix(chunk, at.slab) + at.column + (at.column + i) * slabs.pitch;
  }

 private:
  const Index samples_, entries_;
  const Buffer vectors_, matrices_;
};

// The number of kept samples, their mean as `pivot + offset`, and each group's covariance.
inline void measure(const Threads& threads, const Shape& shape, Index size, const float* x,
                    const bool* mask, float* count, float* pivot, float* offset,
                    float* covariance) {
  const Index samples = shape.samples(), features = shape.features, plane = shape.trailing;
  auto kept = [&](Index begin, Index end) -> Index {
    return mask ? std::count(mask + begin, mask + end, true) : end - begin;
  };
  // Less a sample, a large mean is gone and a constant is exactly zero.
  const Index first = mask ? std::find(mask, mask + samples, true) - mask : 0;
  for (Index i = 0; i < features; i++)
    pivot[i] = first < samples ? x[(first / plane * features + i) * plane + first % plane] : 0;

  const Chunks chunks(shape, size);
  chunks.fill(threads, [&](Index chunk, const Panel& panel, Index begin, Index end) {
    const Index stride = panel.stride(), columns = panel.columns();
    const Index most = std::min(OUTER_ROWS, end - begin);
    const Buffer buffer((most + 3) * stride);
    float *own_pivot = buffer.zeroed((most + 3) * stride), *tile_mean = own_pivot + stride;
    float *tile = tile_mean + stride, *mean = chunks.vector(chunk, panel.first);
    spread(pivot, panel, own_pivot);
    for (Index sample = begin, before = 0; sample < end; sample += OUTER_ROWS) {
      const Index rows = std::min(OUTER_ROWS, end - sample), added = kept(sample, sample + rows);
      if (!added) continue;
      // Centre the tile on its own mean. How far that is from the mean so far adds one more
      // product (Chan, Golub and LeVeque), which goes in as one more row.
      gather<1>(x, shape, mask, {own_pivot}, panel, sample, rows, tile);
      std::fill_n(tile_mean, columns, 0.f);
      add_columns(tile, panel, rows, tile_mean);
      const float share = double(added) / (before + added), weight = std::sqrt(before * share);
      for (Index j = 0; j < columns; j += LANES) {
        const Vector own = load(tile_mean + j) / float(added), apart = own - load(mean + j);
        store(tile_mean + j, own);
        store(tile + rows * stride + j, weight * apart);
        store(mean + j, load(mean + j) + share * apart);
      }
      for (Index r = 0; r < rows; r++)
        if (!mask || mask[sample + r])
          copy_centered<1>(tile + r * stride, tile + r * stride, {tile_mean}, 0, columns);
      before += added;
      Lookahead ahead(x, nullptr, nullptr, shape, panel, sample + rows,
                      std::min(rows, end - sample - rows), chunks.steps(panel) / 2);
      chunks.add(chunk, panel, tile, tile, rows + 1, ahead);
    }
  });

  std::vector<double> counts(chunks.count);
  double total = 0;
  for (Index c = 0; c < chunks.count; c++)
    total += counts[c] = kept(c * chunks.rows, std::min(samples, (c + 1) * chunks.rows));
  *count = total;
  const double each = 1 / std::max(total, 1.0);
  chunks.join(threads, [&](Index group, const Chunks::Place& at) {
    std::vector<double> work((chunks.count + 1) * at.width);
    double *sums = work.data(), *apart = sums + at.width;
    for (Index i = 0, feature = group * size; i < at.width; i++, feature++) {
      double mean = 0;
      for (Index c = 0; c < chunks.count; c++)
        mean += counts[c] * each * chunks.vector(c, at.slab)[at.column + i];
      for (Index c = 0; c < chunks.count; c++)
        apart[c * at.width + i] = chunks.vector(c, at.slab)[at.column + i] - mean;
      const double sample = pivot[feature];
      pivot[feature] = sample + mean;
      offset[feature] = (sample - pivot[feature]) + mean;
    }
    float* matrix = covariance + group * size * size;
    if (at.width < size) std::fill_n(matrix, size * size, 0.f);
    for (Index i = 0; i < at.width; i++) {
      std::fill_n(sums, i + 1, 0.0);
      for (Index c = 0; c < chunks.count; c++) {
        const float* row = chunks.row(c, at, i);
        const double *own = apart + c * at.width, weight = counts[c] * own[i];
        for (Index j = 0; j <= i; j++) sums[j] += row[j] + weight * own[j];
      }
      for (Index j = 0; j <= i; j++) matrix[i * size + j] = matrix[j * size + i] = sums[j] * each;
    }
  });
}

// Over the kept samples, the sum of dy and each block's `dyᵀ (x − pivot − offset)`.
inline void reduce(const Threads& threads, const Shape& shape, Index size, const float* x,
                   const bool* mask, const Center& center, const float* dy, float* total,
                   float* outer) {
  const Chunks chunks(shape, size);
  chunks.fill(threads, [&](Index chunk, const Panel& panel, Index begin, Index end) {
    const Index stride = panel.stride(), most = std::min(OUTER_ROWS, end - begin);
    const Buffer buffer((2 * most + 2) * stride);
    float *pivot = buffer.zeroed((2 * most + 2) * stride), *offset = pivot + stride;
    float *upstream = offset + stride, *centered = upstream + most * stride;
    spread(center.pivot, panel, pivot), spread(center.offset, panel, offset);
    for (Index sample = begin; sample < end; sample += OUTER_ROWS) {
      const Index rows = std::min(OUTER_ROWS, end - sample);
      gather<0>(dy, shape, mask, {}, panel, sample, rows, upstream);
      add_columns(upstream, panel, rows, chunks.vector(chunk, panel.first));
      gather<2>(x, shape, mask, {pivot, offset}, panel, sample, rows, centered);
      Lookahead ahead(x, dy, nullptr, shape, panel, sample + rows,
                      std::min(rows, end - sample - rows), chunks.steps(panel));
      chunks.add(chunk, panel, upstream, centered, rows, ahead);
    }
  });
  chunks.join(threads, [&](Index group, const Chunks::Place& at) {
    std::vector<double> sums(at.width);
    auto add_up = [&](auto row_of, float* to) {
      std::fill(sums.begin(), sums.end(), 0.0);
      for (Index c = 0; c < chunks.count; c++) {
        const float* row = row_of(c);
        for (Index j = 0; j < at.width; j++) sums[j] += row[j];
      }
      std::copy(sums.begin(), sums.end(), to);
    };
    add_up([&](Index c) { return chunks.vector(c, at.slab) + at.column; }, total + group * size);
    float* matrix = outer + group * size * size;
    if (at.width < size) std::fill_n(matrix, size * size, 0.f);
    for (Index i = 0; i < at.width; i++)
      add_up([&](Index c) { return chunks.row(c, at, i); }, matrix + i * size);
  });
}
