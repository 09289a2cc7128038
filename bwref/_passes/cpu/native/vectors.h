// Vectors of LANES floats, in the compiler's own notation, and the register block of a product.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

using Index = std::int64_t;
using Vector = float __attribute__((vector_size(4 * LANES)));
using Quad = float __attribute__((vector_size(16)));

// A product's rows come in bands of this many, and its columns in whole vectors.
constexpr Index BAND = 8;
constexpr Index PADDING = LANES > BAND ? LANES : BAND;
// Four rows of this many sums, the operands and one factor fill 16 registers, or 21 of 32.
constexpr Index MAX_VECTORS = LANES == 16 ? 4 : 3;

constexpr Index parts(Index total, Index each) { return (total + each - 1) / each; }
constexpr Index round_up(Index total, Index each) { return parts(total, each) * each; }

// At any float's address. With memcpy, a store could change anything, and loops would reload all.
template <class V = Vector>
inline V load(const float* from) {
  using Unaligned [[gnu::aligned(4)]] = V;
  return *reinterpret_cast<const Unaligned*>(from);
}

template <class V>
inline void store(float* to, V v) {
  using Unaligned [[gnu::aligned(4)]] = V;
  *reinterpret_cast<Unaligned*>(to) = v;
}

inline float sum_of(const float* values, Index count) {
  Vector sums = {};
  float sum = 0;
  Index j = 0;
  for (; j + LANES <= count; j += LANES) sums += load(values + j);
  for (; j < count; j++) sum += values[j];
  for (j = 0; j < LANES; j++) sum += sums[j];
  return sum;
}

// The first or the second halves of two vectors, entry by entry in turn.
template <int HALF, class V, std::size_t... I>
inline V interleaved(V a, V b, std::index_sequence<I...>) {
  return V{(I % 2 ? b : a)[(HALF * sizeof...(I) + I) / 2]...};
}

// Transposes a square of N vectors, by interleaving its halves log N times.
template <class V, int N>
__attribute__((always_inline)) inline void transpose(V (&rows)[N]) {
#pragma GCC unroll 4
  for (int round = 1; round < N; round *= 2) {
    V mixed[N];
#pragma GCC unroll 8
    for (int i = 0; i < N / 2; i++) {
      mixed[2 * i] = interleaved<0>(rows[i], rows[i + N / 2], std::make_index_sequence<N>());
      mixed[2 * i + 1] = interleaved<1>(rows[i], rows[i + N / 2], std::make_index_sequence<N>());
    }
#pragma GCC unroll 16
    for (int i = 0; i < N; i++) rows[i] = mixed[i];
  }
}

// Sums that stay in registers: R rows of N vectors.
template <int R, int N>
struct Block {
  Vector sums[R][N];

  // Calls `f(sum, row, column)` for each, unrolled.
  template <class F>
  __attribute__((always_inline)) void each(F f) {
#pragma GCC unroll 8
    for (int r = 0; r < R; r++)
#pragma GCC unroll 4
      for (int v = 0; v < N; v++) f(sums[r][v], r, v * LANES);
  }

  // Adds `a b`, where a(r, k) is at `a[r * across + k * along]` and b's rows are `stride` apart.
  __attribute__((always_inline)) void add_product(const float* a, Index across, Index along,
                                                  const float* b, Index stride, Index depth) {
#pragma GCC unroll 2
    for (Index k = 0; k < depth; k++, a += along, b += stride)
      each([&](Vector& sum, int r, int j) { sum += a[r * across] * load(b + j); });
  }
};

// How many of the `left` vectors the next block takes. One alone is slow, so none is left over.
constexpr Index next_vectors(Index left) {
  return left == MAX_VECTORS + 1 ? MAX_VECTORS - 1 : std::min(left, MAX_VECTORS);
}

// Calls `f(block)` with the kind of block for so many vectors. Its rows divide a band.
template <class F>
inline void with_block(Index vectors, F f) {
  if (vectors == 1) return f(Block<8, 1>{});
  if (vectors == 2) return f(Block<4, 2>{});
  if (vectors == 3) return f(Block<4, 3>{});
  f(Block<4, MAX_VECTORS>{});
}

template <int R, int N>
constexpr Index rows_of(const Block<R, N>&) {
  return R;
}
