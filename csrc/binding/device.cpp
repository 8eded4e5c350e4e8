#include "binding/device.h"

#include <algorithm>

#include "cpu/backend.h"
#include "cuda/backend.h"

namespace bnext {
namespace {

// Below this, handing the GIL over costs more than other threads gain.
constexpr int64_t elements_worth_the_gil = 1 << 15;

// Through torch, which restores the previous device without creating a context on it.
Within on_card(int index) {
  return Within(cuda::current_device() == index ? py::object() : torch().cuda_device(index));
}

class TorchContext final : public cuda::Context {
 public:
  explicit TorchContext(const Tensor& x) : x_(x) {
    device = x.device().index;
    if (x.device().type == dlpack::cuda &&
        torch().exchange->current_stream(dlpack::cuda, device, &stream) != 0) {
      throw py::error_already_set();
    }
  }

  // Torch's allocator hands freed memory only to later work on the same stream.
  void* workspace(int64_t bytes) override {
    workspace_ = x_.new_empty({bytes}, torch().uint8);
    return workspace_.data();
  }

  bool shares_device() override { return is_true(torch().shares_device); }

 private:
  const Tensor& x_;
  Tensor workspace_;
};

}  // namespace

int thread_count() {
  static const py::handle get_num_threads =
      py::object(py::module_::import("torch").attr("get_num_threads")).release();
  return get_num_threads().cast<int>();
}

Device::Device(const Tensor& x) : x_(x) {
  is_cuda_ = x.device().type == (cuda::is_emulated() ? dlpack::cpu : dlpack::cuda);
  if (is_cuda_) {
    const Within card = on_card(x.device().index);
    cuda::require_kernels(x.device().index);
  } else if (x.device().type != dlpack::cpu) {
    throw cuda::Unavailable("bnext has kernels for CPUs and NVIDIA GPUs only");
  }
}

int64_t Device::gate_bytes(const Shape& shape, DType dtype) const {
  if (shape.elements() == 0) return 0;
  return is_cuda_ ? cuda::gate_bytes(shape, dtype, x_.device().index)
                  : cpu::gate_bytes(shape, dtype);
}

bool Device::is_quick_at(const Transposition& problem) const {
  return !is_cuda_ ||
         std::min(problem.shape.channels, problem.shape.inner) >= cuda::shortest_transposed;
}

template <class Task>
void Device::run(const Task& problem) const {
  if (problem.shape.channels == 0) return;
  if (is_cuda_) {
    const Within card = on_card(x_.device().index);
    TorchContext context(x_);
    cuda::run(problem, context);
    return;
  }
  const int threads = thread_count();
  std::optional<py::gil_scoped_release> unlocked;
  if (problem.shape.elements() >= elements_worth_the_gil) unlocked.emplace();
  cpu::run(problem, threads);
}

template void Device::run(const Forward&) const;
template void Device::run(const Backward&) const;
template void Device::run(const Pooling&) const;
template void Device::run(const Transposition&) const;

}  // namespace bnext
