// The library's entry points. It is compiled once for each instruction set, with LANES to suit.
#include <vector>

#include "chain.h"
#include "tensorflow.h"
#include "xla.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

tensorflow::Api tensorflow_api;
Index tensorflow_threads;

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

// Runs a chain on `count` threads. Returns 1 if memory ran out.
EXPORT int bw_run(const void* code, const Index* lengths, Index rank, float* const* arrays,
                  Index count, OpenMp* parallel) {
  try {
    const Threads threads = parallel ? openmp_threads(count, parallel) : own_threads(count);
    run_chain(threads, code, lengths, rank, arrays);
    return 0;
  } catch (const std::bad_alloc&) {
    return 1;
  }
}

EXPORT void bw_use_tensorflow(const tensorflow::Api* api, int threads) {
  tensorflow_api = *api, tensorflow_threads = threads;
}

// The same as a kernel for TensorFlow, once `bw_use_tensorflow` has been called.
EXPORT void bw_tensorflow(void*, tensorflow::Context* context) {
  const tensorflow::Api& tf = tensorflow_api;
  tensorflow::Status* status = tf.new_status();
  try {
    tensorflow::compute(tf, own_threads(tensorflow_threads), context, status);
  } catch (const std::bad_alloc&) {
    tf.set_status(status, tensorflow::RESOURCE_EXHAUSTED, "Whitening ran out of memory");
  }
  if (tf.code(status)) tf.fail(context, status);
  tf.delete_status(status);
}

// The same as a handler for XLA. Its one attribute is the code, and an absent operand is empty.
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
    const xla::Buffer& first = *frame->arguments.items[0];
    run_chain(xla_threads(frame), frame->attributes.items[0]->data, first.lengths, first.rank,
              slots.data());
    return nullptr;
  } catch (const std::bad_alloc&) {
    xla::NewError error{xla::head_of<xla::NewError>, "Whitening ran out of memory",
                        xla::RESOURCE_EXHAUSTED};
    return frame->api->new_error(&error);
  }
}
