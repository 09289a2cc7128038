// A chain as the kernel of a TensorFlow op, through the C API that TensorFlow keeps stable.
//
// Building this package must not need TensorFlow's headers, so Python hands over the functions.
#pragma once

#include <memory>

#include "chain.h"

namespace tensorflow {

constexpr int FLOAT = 1, INVALID_ARGUMENT = 3, RESOURCE_EXHAUSTED = 8;

struct Context;
struct Status;
struct Tensor;

// In the order of `_C_API` in Python.
struct Api {
  int (*inputs)(Context*);
  int (*outputs)(Context*);
  void (*input)(Context*, int, Tensor**, Status*);
  Tensor* (*allocate)(Context*, int, int dtype, const Index*, int rank, std::size_t bytes, Status*);
  void (*fail)(Context*, Status*);
  void* (*data)(const Tensor*);
  int (*rank)(const Tensor*);
  Index (*length)(const Tensor*, int axis);
  Index (*entries)(const Tensor*);
  void (*release)(Tensor*);
  Status* (*new_status)();
  void (*set_status)(Status*, int code, const char*);
  int (*code)(const Status*);
  void (*delete_status)(Status*);
};

// The op's inputs are the chain's code, its layout, and its operands, of which an absent one is
// empty. The layout is the number of an operand that must be as large as the first, and then each
// result's rank and lengths. A result with a rank of -1 has the shape of the first operand.
inline void compute(const Api& tf, const Threads& threads, Context* context, Status* status) {
  std::vector<std::unique_ptr<Tensor, void (*)(Tensor*)>> tensors;
  for (int i = 0; i < tf.inputs(context); i++) {
    Tensor* input = nullptr;
    tf.input(context, i, &input, status);
    if (tf.code(status)) return;
    tensors.emplace_back(input, tf.release);
  }
  const auto* chain = static_cast<const Chain*>(tf.data(tensors[0].get()));
  const auto* layout = static_cast<const Index*>(tf.data(tensors[1].get()));
  const Tensor *first = tensors[2].get(), *other = tensors[2 + *layout++].get();
  std::vector<Index> batch(tf.rank(first));
  for (std::size_t i = 0; i < batch.size(); i++) batch[i] = tf.length(first, i);
  const bool has_features =
      chain->axis < 0 || (chain->axis < tf.rank(first) && batch[chain->axis] == chain->features);
  if (!has_features || tf.entries(other) != tf.entries(first))
    return tf.set_status(status, INVALID_ARGUMENT,
                         "Whitening got a batch, or a gradient, of an unexpected shape");

  for (int i = 0; i < tf.outputs(context); i++) {
    const Index rank = *layout++;
    const auto shape = rank < 0 ? batch : std::vector<Index>(layout, layout + rank);
    layout += std::max<Index>(rank, 0);
    std::size_t bytes = sizeof(float);
    for (Index length : shape) bytes *= length;
    Tensor* result = tf.allocate(context, i, FLOAT, shape.data(), shape.size(), bytes, status);
    if (tf.code(status)) return;
    tensors.emplace_back(result, tf.release);
  }
  std::vector<float*> arrays;
  for (auto each = tensors.begin() + 2; each < tensors.end(); each++)
    arrays.push_back(tf.entries(each->get()) ? static_cast<float*>(tf.data(each->get())) : nullptr);
  run_chain(threads, chain, batch.data(), batch.size(), arrays.data());
}

}  // namespace tensorflow
