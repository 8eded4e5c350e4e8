// What the forward and backward functors share.
#pragma once

#include "cuda/ring.cuh"
#include "math/activations.h"
#include "math/finalize.h"

namespace bnext::cuda {

using namespace BNEXT_TARGET;

template <DType dtype, Variant variant, bool is_checked>
struct Pass {
  static constexpr bool checked = is_checked;
  static constexpr bool has_options = variant == Variant::general,
                        adds = variant == Variant::add_relu;
  using Elements = Format<dtype>;
  using Real = typename Elements::Real;
  using Values = typename Elements::Values;
  using Tile = Slab<dtype, checked>;
  using Loaded = cuda::Loaded<Tile>;
  static constexpr int lanes = Elements::lanes;

  // Whether a tensor is given, which the simple variants know beforehand.
  static BNEXT_DEVICE Source source(const void* tensor, bool in_simple_variant) {
    return {tensor, has_options ? tensor != nullptr : in_simple_variant};
  }

  template <class Use>
  static BNEXT_DEVICE void with_functor(Activation activation, Use use) {
    if constexpr (variant == Variant::plain)
      use(Identity{});
    else if constexpr (!has_options)
      use(Relu{});
    else
      with_activation<Real>(activation, use);
  }

  // Of an activation that has gates.
  static BNEXT_DEVICE auto clamp(Activation activation) {
    if constexpr (!has_options)
      return Relu{};
    else
      return Clamp(activation.kind);
  }

  // The activation's input. Backward must get the same bits as forward did.
  template <class PerLane>
  static BNEXT_DEVICE Values before_activation(const Sources& sources, const Loaded& loaded,
                                               const PerLane (&per_lane)[lanes]) {
    Values z = Elements::unpack(*loaded.x);
    BNEXT_UNROLL
    for (int lane = 0; lane < lanes; ++lane) z[lane] = per_lane[lane].affine(z[lane]);
    if (sources.residual) {
      const Values residual = Elements::unpack(*static_cast<const Pack*>(loaded.side));
      BNEXT_UNROLL
      for (int lane = 0; lane < lanes; ++lane) z[lane] += residual[lane];
    }
    return z;
  }

  // Writes zero to the lanes that are in the slab but not valid.
  static BNEXT_DEVICE void store(void* tensor, const Loaded& loaded, Values values,
                                 const Launch& launch) {
    Pack* const to = static_cast<Pack*>(tensor) + loaded.spot.pack;
    BNEXT_UNROLL
    for (int lane = 0; lane < lanes; ++lane) {
      if (!(loaded.lanes.valid >> lane & 1)) values[lane] = 0;
    }
    const Pack pack = Elements::pack(values);
    if (loaded.lanes.owned == Elements::all_lanes)
      return store_pack(to, pack.words, launch.plan.passing_stores);
    const auto stored = same_bits<typename Elements::StoredPack>(pack);
    BNEXT_UNROLL
    for (int lane = 0; lane < lanes; ++lane) {
      if (loaded.lanes.owned >> lane & 1)
        reinterpret_cast<typename Elements::Stored*>(to)[lane] = stored.of[lane];
    }
  }
};

}  // namespace bnext::cuda
