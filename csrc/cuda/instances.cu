// The kernels of the dtype that BNEXT_DTYPE names.
#include "cuda/backward.cuh"
#include "cuda/forward.cuh"
#include "cuda/kernel.cuh"

namespace bnext::cuda {

template <class Direction, DType dtype, Variant variant>
using PassOf = std::conditional_t<std::is_same_v<Direction, Forward>, ForwardPass<dtype, variant>,
                                  BackwardPass<dtype, variant>>;

template <class Direction, DType dtype>
Kernel<Direction> find_kernel(Variant variant) {
  // float64 has half as many lanes per byte as float32, which leaves it time for the checks.
  if constexpr (dtype != DType::f64) {
    if (variant == Variant::plain) return batch_norm<PassOf<Direction, dtype, Variant::plain>>;
    if (variant == Variant::clamp) return batch_norm<PassOf<Direction, dtype, Variant::clamp>>;
    if (variant == Variant::general) return batch_norm<PassOf<Direction, dtype, Variant::general>>;
  }
  return batch_norm<PassOf<Direction, dtype, Variant::checked>>;
}

template Kernel<Forward> find_kernel<Forward, DType::BNEXT_DTYPE>(Variant);
template Kernel<Backward> find_kernel<Backward, DType::BNEXT_DTYPE>(Variant);

}  // namespace bnext::cuda
