// The CUDA back end, as the binding sees it. It needs no CUDA header.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "cuda/plan.h"
#include "pool_problem.h"
#include "problem.h"

namespace bnext::cuda {

struct Unavailable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// What a call borrows from the framework. `device` is current while the call runs.
struct Context {
  int device = 0;
  void* stream = nullptr;

  // Once per call at most. The memory stays valid for the work that the call queues.
  virtual void* workspace(int64_t bytes) = 0;
  // Whether collectives may be running beside our kernels.
  virtual bool shares_device() = 0;

 protected:
  ~Context() = default;
};

std::vector<std::string> architectures();
bool is_emulated();

// These throw Unavailable. The functions below them need require_kernels to have passed.
int current_device();
const Limits& require_kernels(int device);

int64_t gate_bytes(const Shape& shape, DType dtype, int device);
void run(const Forward& problem, Context& context);
void run(const Backward& problem, Context& context);
// With a side shorter than this, a transposition's tiles are too empty to be worth it.
inline constexpr int shortest_transposed = 16;
void run(const Transposition& problem, Context& context);
// Throws std::invalid_argument from 2^31 elements on.
void run(const Pooling& problem, Context& context);

}  // namespace bnext::cuda
