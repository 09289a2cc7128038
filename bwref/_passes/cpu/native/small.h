// Running a recorded program on each group's small matrices, while they are in the cache.
#pragma once

#include <cmath>

#include "threads.h"
#include "tiles.h"

// In the order of `_CODES` in Python.
enum Code : std::int32_t {
  CONSTANT,
  IDENTITY,
  IS_FEATURE,
  LOAD,
  STORE,
  ADD,
  SUBTRACT,
  MULTIPLY,
  DIVIDE,
  LESS,
  WHERE,
  SQRT,
  TRANSPOSE,
  SUM_ACROSS,
  SUM_DOWN,
  PRODUCT
};

// A register, and which sides of its value are as long as the group.
struct Operand {
  std::int32_t index, tall, wide;
};

struct Step {
  Code code;
  Operand out, in[3];
  // For a load or a store: which array, which of its rows of features, and whether all groups have
  // one value.
  std::int32_t array, row, shared;
  float constant;
};

// A value in a register. One that is not wide fills a vector, so that it broadcasts by a stride of
// 0. What lies beyond the group's size means nothing, and no sum or product reads it.
struct Tile {
  float* values;
  Index down, across;
  float* at(Index i, Index j) const { return values + i * down + j * across; }
};

// Not a multiple of a page, or the same entries of all registers would share a set of the cache.
constexpr Index register_size(Index pitch) { return pitch * pitch + 80; }

// A group of SIZE features, whose short loops the compiler can unroll. With 0, of `any_size`.
template <Index SIZE>
void run_group(const Step* steps, Index count, Index features, Index any_size, Index group,
               float* const* arrays, float* registers) {
  const Index size = SIZE ? SIZE : any_size;
  const Index pitch = round_up(size, PADDING), real = std::min(size, features - group * size);
  auto tile = [&](const Operand& x) {
    return Tile{registers + x.index * register_size(pitch), x.tall * (x.wide ? pitch : LANES),
                x.wide};
  };
  for (const Step* step = steps; step < steps + count; step++) {
    const Tile out = tile(step->out), a = tile(step->in[0]), b = tile(step->in[1]),
               c = tile(step->in[2]);
    const Index rows = step->out.tall ? size : 1, columns = step->out.wide ? size : 1;
    auto by_vectors = [&](auto f) {
      auto one = [&](Index i, Index j) {
        store(out.at(i, j), f(load(a.at(i, j)), load(b.at(i, j)), load(c.at(i, j))));
      };
      for (Index i = 0; i < rows; i++)
        if (columns == 1)
          one(i, 0);
        else
          for (Index j = 0; j < size; j += LANES) one(i, j);
    };
    auto by_entries = [&](auto f) {
      for (Index i = 0; i < rows; i++) {
        if (!step->out.wide) std::fill_n(out.at(i, 0), LANES, float(f(i, 0)));
        for (Index j = 0; step->out.wide && j < size; j++) out.at(i, 0)[j] = f(i, j);
      }
    };
    // A vector has no entries for the padding of a last group, where a stack of matrices has.
    const Index length = step->out.wide && !step->out.tall ? real : columns;
    auto memory = [&](Index i) {
      float* start = arrays[step->array] + step->row * features;
      return start + (step->shared ? 0 : group * rows * columns) + i * columns;
    };

    switch (step->code) {
      case CONSTANT:
        by_entries([&](Index, Index) { return step->constant; });
        break;
      case IDENTITY:
        std::fill_n(out.values, size * pitch, 0.f);
        for (Index i = 0; i < size; i++) *out.at(i, i) = 1;
        break;
      case IS_FEATURE:
        by_entries([&](Index, Index j) { return j < real; });
        break;
      case LOAD:
        if (length < size)
          by_entries([&](Index i, Index j) { return j < length ? memory(i)[j] : 0; });
        for (Index i = 0; length == size && i < rows; i++)
          copy_centered<0>(memory(i), out.at(i, 0), {}, 0, size);
        break;
      case STORE:
        for (Index i = 0; i < rows && !(step->shared && group); i++)
          if (length == size)
            copy_centered<0>(a.at(i, 0), memory(i), {}, 0, size);
          else
            std::copy_n(a.at(i, 0), length, memory(i));
        break;
      case ADD:
        by_vectors([](Vector x, Vector y, Vector) { return x + y; });
        break;
      case SUBTRACT:
        by_vectors([](Vector x, Vector y, Vector) { return x - y; });
        break;
      case MULTIPLY:
        by_vectors([](Vector x, Vector y, Vector) { return x * y; });
        break;
      case DIVIDE:
        by_vectors([](Vector x, Vector y, Vector) { return x / y; });
        break;
      case LESS:
        by_vectors([](Vector x, Vector y, Vector) { return x < y ? Vector{} + 1 : Vector{}; });
        break;
      case WHERE:
        by_vectors([](Vector x, Vector y, Vector z) { return x > 0 ? y : z; });
        break;
      case SQRT:
        by_entries([&](Index i, Index j) { return std::sqrt(*a.at(i, j)); });
        break;
      case TRANSPOSE:
        if (rows == columns && rows > 1)
          copy_transposed(a.values, pitch, out.values, pitch, size, size);
        else
          by_entries([&](Index i, Index j) { return *a.at(j, i); });
        break;
      case SUM_ACROSS:
        by_entries([&](Index i, Index) { return sum_of(a.at(i, 0), size); });
        break;
      case SUM_DOWN:
        for (Index j = 0; j < columns; j += LANES) {
          Vector sum = {};
          for (Index i = 0; i < size; i++) sum += load(a.at(i, j));
          store(out.at(0, j), sum);
        }
        break;
      case PRODUCT:
        for (Index v = 0, n, vectors = parts(size, LANES); v < vectors; v += n)
          with_block(n = next_vectors(vectors - v), [&](auto zeros) {
            for (Index i = 0; i < size; i += rows_of(zeros)) {
              auto block = zeros;
              block.add_product(a.at(i, 0), pitch, 1, b.at(0, v * LANES), pitch, size);
              block.each(
                  [&](Vector& sum, int r, int j) { store(out.at(i + r, v * LANES + j), sum); });
            }
          });
    }
  }
}

inline void run_program(const Threads& threads, const Step* steps, Index count, Index registers,
                        Index features, Index size, float* const* arrays) {
  const Index groups = parts(features, size), pitch = round_up(size, PADDING);
  const Index each = parts(groups, 2 * threads.count), entries = registers * register_size(pitch);
  threads.run(parts(groups, each), 16 * groups * count * pitch * pitch, [&](Index task) {
    const Buffer buffer(entries);
    if (size < pitch) buffer.zeroed(entries);  // Leftovers in the padding could be slow to compute.
    const auto run = size == 64 ? run_group<64> : size == 16 ? run_group<16> : run_group<0>;
    for (Index group = task * each; group < std::min(groups, (task + 1) * each); group++)
      run(steps, count, features, size, group, arrays, buffer.get());
  });
}
