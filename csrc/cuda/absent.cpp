// Stands in for the CUDA back end in a build without nvcc.
#include "cuda/backend.h"

namespace bnext::cuda {
namespace {

[[noreturn]] void refuse() {
  throw Unavailable(
      "this build of bnext has no CUDA kernels. To get them, reinstall bnext with nvcc on PATH, or "
      "on a machine where nvidia-smi works");
}

}  // namespace

std::vector<std::string> architectures() { return {}; }
bool is_emulated() { return false; }
int current_device() { refuse(); }
const Limits& require_kernels(int) { refuse(); }
int64_t gate_bytes(const Shape&, DType, int) { refuse(); }
void run(const Forward&, Context&) { refuse(); }
void run(const Backward&, Context&) { refuse(); }
void run(const Pooling&, Context&) { refuse(); }
void run(const Transposition&, Context&) { refuse(); }

}  // namespace bnext::cuda
