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

// The variant if it is among those listed, and otherwise the general one.
template <class Direction, DType dtype, bool checked, Variant... listed>
Kernel<Direction> find_among(Variant variant) {
  Kernel<Direction> found = kernel<Direction, dtype, Variant::general, checked>;
  ((found = variant == listed ? kernel<Direction, dtype, listed, checked> : found), ...);
  return found;
}

// `shortcuts` are variants that only save time.
template <class Direction, DType dtype, bool checked, Variant... shortcuts>
Kernel<Direction> find_variant(Variant variant) {
  if constexpr (std::is_same_v<Direction, Forward>)
    return find_among<Direction, dtype, checked, Variant::further, Variant::prelu, shortcuts...>(
        variant);
  else
    return find_among<Direction, dtype, checked, Variant::mish, Variant::prelu, shortcuts...>(
        variant);
}

template <class Direction, DType dtype>
Kernel<Direction> find_kernel(Variant variant, [[maybe_unused]] bool checked) {
  // float64 has half as many lanes per byte as float32, which leaves it time for everything.
  if constexpr (dtype == DType::f64)
    return find_variant<Direction, dtype, true>(variant);
  else
    return checked ? find_variant<Direction, dtype, true, Variant::plain, Variant::relu,
                                  Variant::add_relu>(variant)
                   : find_variant<Direction, dtype, false, Variant::plain, Variant::relu,
                                  Variant::add_relu>(variant);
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
