// The kernels of the dtype that BNEXT_DTYPE names.
#include "cuda/backward.cuh"
#include "cuda/forward.cuh"
#include "cuda/kernel.cuh"
#include "cuda/pooling.cuh"
#include "cuda/transpose.cuh"

namespace bnext::cuda {

template <class Direction, DType dtype, Variant variant, bool checked>
constexpr Kernel<Direction> kernel = batch_norm<
    std::conditional_t<std::is_same_v<Direction, Forward>, ForwardPass<dtype, variant, checked>,
                       BackwardPass<dtype, variant, checked>>>;

template <class Direction, DType dtype, bool checked>
Kernel<Direction> find_variant(Variant variant) {
  switch (variant) {
    case Variant::plain: return kernel<Direction, dtype, Variant::plain, checked>;
    case Variant::relu: return kernel<Direction, dtype, Variant::relu, checked>;
    case Variant::add_relu: return kernel<Direction, dtype, Variant::add_relu, checked>;
    default: return kernel<Direction, dtype, Variant::general, checked>;
  }
}

template <class Direction, DType dtype>
Kernel<Direction> find_kernel([[maybe_unused]] Variant variant, [[maybe_unused]] bool checked) {
  // float64 has half as many lanes per byte as float32, which leaves it time for everything.
  if constexpr (dtype == DType::f64)
    return kernel<Direction, dtype, Variant::general, true>;
  else
    return checked ? find_variant<Direction, dtype, true>(variant)
                   : find_variant<Direction, dtype, false>(variant);
}

template <DType dtype>
Transposer find_transposer() {
  return transpose<dtype>;
}

template PoolKernel find_pool_kernel<DType::BNEXT_DTYPE>(const Pooling&, int);
template Transposer find_transposer<DType::BNEXT_DTYPE>();
template Kernel<Forward> find_kernel<Forward, DType::BNEXT_DTYPE>(Variant, bool);
template Kernel<Backward> find_kernel<Backward, DType::BNEXT_DTYPE>(Variant, bool);

}  // namespace bnext::cuda
