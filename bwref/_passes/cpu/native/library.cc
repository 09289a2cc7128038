// The library's entry points. It is compiled once for each instruction set, with LANES to suit.
#include <vector>

#include "affine.h"
#include "outer.h"
#include "small.h"
#include "xla.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

enum Pass { MEASURE, APPLY, REDUCE, INPUT_GRADIENT };
// The order of `Operands` in Python, and then of up to four results. An absent one is null.
enum Slot { X, MASK, PIVOT, OFFSET, DY, MATRICES, D_COVARIANCE, BIAS, RESULTS };

// `sizes` is the pass, the three lengths of the batch, and the widths of a group and of a block.
void run_pass(const Threads& threads, const Index* sizes, float* const* slots) {
  const Shape shape{sizes[1], sizes[2], sizes[3]};
  const Index group = sizes[4], block = sizes[5];
  auto at = [&](int slot) { return slots[slot]; };
  const auto* mask = reinterpret_cast<const bool*>(slots[MASK]);
  const Center center{at(PIVOT), at(OFFSET)};
  if (sizes[0] == MEASURE)
    return measure(threads, shape, group, at(X), mask, at(RESULTS), at(RESULTS + 1),
                   at(RESULTS + 2), at(RESULTS + 3));
  if (sizes[0] == REDUCE)
    return reduce(threads, shape, block, at(X), mask, center, at(DY), at(RESULTS), at(RESULTS + 1));
  const Slabs slabs(shape.features, block);
  const bool forward = sizes[0] == APPLY;
  const Factors of_x(slabs, at(forward ? MATRICES : D_COVARIANCE), forward ? block : group,
                     forward);
  const Factors of_dy(slabs, forward ? nullptr : at(MATRICES), block, false);
  Affine{shape, slabs, at(X), at(DY), at(BIAS), mask, center, of_x, of_dy, at(RESULTS)}.run(
      threads);
}

// Runs a pass. Or, given `steps`, a program, whose `sizes` are its numbers of steps and of
// registers, the features and the width of a group.
void run(const Threads& threads, const void* steps, const Index* sizes, float* const* slots) {
  if (!steps) return run_pass(threads, sizes, slots);
  run_program(threads, static_cast<const Step*>(steps), sizes[0], sizes[1], sizes[2], sizes[3],
              slots);
}

Threads xla_threads(const xla::Frame* frame) {
  auto failed = [frame](void* error) {
    xla::Error arguments{xla::head_of<xla::Error>, error};
    if (error) frame->api->destroy_error(&arguments);
    return error != nullptr;
  };
  Index count = 1;
  xla::CountThreads counting{xla::head_of<xla::CountThreads>, frame->context, &count};
  if (failed(frame->api->count_threads(&counting))) count = 1;  // XLA has no pool.
  return {count, 2'000'000, [=](const Threads::Work& work, Index others) {
            auto call = [](void* data) {
              (*std::unique_ptr<Threads::Work>(static_cast<Threads::Work*>(data)))();
            };
            while (others--) {
              auto* copy = new Threads::Work(work);
              xla::Schedule task{xla::head_of<xla::Schedule>, frame->context, call, copy};
              if (failed(frame->api->schedule(&task))) delete copy;
            }
            work();
          }};
}

}  // namespace

// The most lanes that this processor's vectors have.
EXPORT int bw_lanes() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") ? 16 : 8;
#endif
  return 4;
}

// Runs a pass or a program on `count` threads. Returns 1 if memory ran out.
EXPORT int bw_run(const void* steps, const Index* sizes, float* const* slots, Index count,
                  OpenMp* parallel) {
  try {
    run(parallel ? openmp_threads(count, parallel) : own_threads(count), steps, sizes, slots);
    return 0;
  } catch (const std::bad_alloc&) {
    return 1;
  }
}

// The same as a handler for XLA. Its attributes are `sizes` and, for a program, `steps`. An
// absent operand is empty.
EXPORT void* bw_xla(xla::Frame* frame) {
  if (frame->head.extension && frame->head.extension->kind == xla::METADATA) {
    auto* metadata = reinterpret_cast<xla::MetadataExtension*>(frame->head.extension)->metadata;
    metadata->version = {xla::head_of<xla::Version>, xla::MAJOR, xla::MINOR};
    metadata->traits = 0;
    return nullptr;
  }
  try {
    std::vector<float*> slots;
    for (const xla::Buffers& buffers : {frame->arguments, frame->results})
      for (Index i = 0; i < buffers.count; i++) {
        const xla::Buffer& buffer = *buffers.items[i];
        const bool empty = buffer.rank && !buffer.lengths[0];
        slots.push_back(empty ? nullptr : static_cast<float*>(buffer.data));
      }
    const xla::Attributes& given = frame->attributes;
    run(xla_threads(frame), given.count > 1 ? given.items[1]->data : nullptr,
        static_cast<const Index*>(given.items[0]->data), slots.data());
    return nullptr;
  } catch (const std::bad_alloc&) {
    xla::NewError error{xla::head_of<xla::NewError>, "Whitening ran out of memory",
                        xla::RESOURCE_EXHAUSTED};
    return frame->api->new_error(&error);
  }
}
