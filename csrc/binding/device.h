// Runs a problem on the back end that a tensor's device calls for.
#pragma once

#include "binding/tensor.h"

namespace bnext {

// The size of torch's pool of CPU threads.
int thread_count();

class Device {
 public:
  // Throws cuda::Unavailable if this build cannot serve x's device.
  explicit Device(const Tensor& x);

  int64_t gate_bytes(const Shape& shape, DType dtype) const;

  // Whether its own transposition is quicker than torch's copy.
  bool is_quick_at(const Transposition& problem) const;

  // Forward, Backward, Pooling or Transposition.
  template <class Task>
  void run(const Task& problem) const;

 private:
  const Tensor& x_;
  bool is_cuda_;
};

}  // namespace bnext
