// Running a chain: passes and programs, one after the other, on the arrays of one call.
#pragma once

#include <vector>

#include "affine.h"
#include "outer.h"
#include "small.h"

// The code of a chain is what `library.encoded` writes: a `Chain`, and then for each of its links a
// `Link`, a `Place` for each of the link's operands and results, and a program's steps.
struct Chain {
  std::int32_t links, features;
  std::int32_t axis;  // the feature axis of the first array, or -1 if no link reads a batch
};

enum Kind : std::int32_t { MEASURE, APPLY, REDUCE, INPUT_GRADIENT, PROGRAM, TOTAL };

struct Link {
  Kind kind;
  std::int32_t group, block;  // the matrices' sides
  std::int32_t places, steps, registers;
};

struct Place {
  std::int32_t array, offset;  // The array of an absent operand is -1, or is itself null.
};

// The order of `Operands` in Python, and then of a pass's results.
enum Slot { X, MASK, PIVOT, OFFSET, DY, MATRICES, D_COVARIANCE, BIAS, RESULTS };

inline void run_pass(const Threads& threads, const Link& link, const Shape& shape,
                     float* const* slots) {
  auto at = [&](int slot) { return slots[slot]; };
  const auto* mask = reinterpret_cast<const bool*>(slots[MASK]);
  const Center center{at(PIVOT), at(OFFSET)};
  if (link.kind == MEASURE)
    return measure(threads, shape, link.group, at(X), mask, at(RESULTS), at(RESULTS + 1),
                   at(RESULTS + 2), at(RESULTS + 3));
  if (link.kind == REDUCE)
    return reduce(threads, shape, link.block, at(X), mask, center, at(DY), at(RESULTS),
                  at(RESULTS + 1));
  const Slabs slabs(shape.features, link.block);
  const bool forward = link.kind == APPLY;
  const Factors of_x(slabs, at(forward ? MATRICES : D_COVARIANCE),
                     forward ? link.block : link.group, forward);
  const Factors of_dy(slabs, forward ? nullptr : at(MATRICES), link.block, false);
  Affine{shape, slabs, at(X), at(DY), at(BIAS), mask, center, of_x, of_dy, at(RESULTS)}.run(
      threads);
}

// `lengths` are those of the first array's axes.
inline void run_chain(const Threads& threads, const void* code, const Index* lengths, Index rank,
                      float* const* arrays) {
  const auto* chain = static_cast<const Chain*>(code);
  Shape shape{1, chain->features, 1};
  for (Index i = 0; i < rank; i++)
    if (i != chain->axis) (i < chain->axis ? shape.leading : shape.trailing) *= lengths[i];

  const auto* link = reinterpret_cast<const Link*>(chain + 1);
  for (Index done = 0; done < chain->links; done++) {
    const auto* places = reinterpret_cast<const Place*>(link + 1);
    const auto* steps = reinterpret_cast<const Step*>(places + link->places);
    std::vector<float*> slots;
    for (const Place* at = places; at < places + link->places; at++)
      slots.push_back(at->array < 0 ? nullptr : arrays[at->array] + at->offset);
    if (link->kind == PROGRAM)
      run_program(threads, steps, link->steps, link->registers, shape.features, link->group,
                  slots.data());
    else if (link->kind == TOTAL)
      *slots[1] = sum_of(slots[0], round_up(shape.features, link->group) * link->group);
    else
      run_pass(threads, *link, shape, slots.data());
    link = reinterpret_cast<const Link*>(steps + link->steps);
  }
}
