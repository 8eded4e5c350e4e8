// What a back end is asked to do. Plain data: no Python, torch or CUDA types.
#pragma once

#include <cstdint>

namespace bnext {

enum class DType : uint8_t { f64, f32, f16, bf16 };

constexpr int element_bytes(DType dtype) {
  return dtype == DType::f64 ? 8 : dtype == DType::f32 ? 4 : 2;
}

constexpr double largest_finite(DType dtype) {
  return dtype == DType::f64   ? 1.7976931348623157e308
         : dtype == DType::f32 ? 3.4028234663852886e38
         : dtype == DType::f16 ? 65504.
                               : 3.3895313892515355e38;
}

// The back ends treat these specially. The list in math/activations.h has the further values.
enum class ActivationKind : uint8_t { identity, relu, relu6 };

struct Activation {
  ActivationKind kind;
  double parameter;  // leaky_relu's negative slope, elu's alpha

  // The slope is 0 or 1, so one bit per element records it.
  constexpr bool is_clamp() const {
    return kind == ActivationKind::relu || kind == ActivationKind::relu6;
  }
};

// Every dense tensor is (outer, channels, inner) in memory order. inner = 1 is channels-last.
struct Shape {
  int64_t outer, channels, inner;

  constexpr int64_t per_channel() const { return outer * inner; }
  constexpr int64_t elements() const { return outer * channels * inner; }
};

// One value per channel, with its own dtype and stride. `data` is null when the tensor is absent.
struct ChannelVector {
  void* data;
  int64_t stride;
  DType dtype;
};

// Statistics and partials are tables of (rows, channels) in the compute type: double for f64 input,
// float for the rest.
enum StatsRow {
  row_mean_hi,
  row_scale,
  row_shift,
  row_mean_lo,
  row_inv_std,
  row_count,
  stats_rows
};
inline constexpr const char* stats_names[] = {"mean_hi", "scale",   "shift",
                                              "mean_lo", "inv_std", "count"};
inline constexpr int forward_partial_rows = 4;
inline constexpr int backward_partial_rows = 3;

// A synchronised layer calls the back end twice, with a collective in between.
enum class Stage : uint8_t {
  whole,
  reduce,  // write this rank's partial, and nothing else
  apply,   // merge the partials of `ranks` ranks in order, then finalize and map
};

// The element tensors of a call share one shape, dtype and memory order, and are aligned to their
// element only. There is at least one channel; outer or inner may be 0.
struct Problem {
  Shape shape;
  DType dtype;
  Activation activation;
  bool batch_stats;
  const void* x;
  const void* residual;  // optional
  const uint8_t* mask;   // optional: (outer, inner), nonzero where valid
  uint8_t* gates;        // optional: forward writes a clamp's slopes, backward reads them
  void* stats;           // forward writes them unless null, backward reads them
  Stage stage;
  void* partials;  // (ranks, partial rows, channels), outside Stage::whole
  int64_t ranks;
  const void* own_partial;  // in Stage::apply: this rank's, for the parameters' gradients
};

struct Forward : Problem {
  void* y;                     // null for the statistics alone
  ChannelVector weight, bias;  // 1 and 0 where absent
  ChannelVector running_mean,
      running_var;   // updated with batch_stats, else read: 0 and 1 if absent
  int64_t* counter;  // optional: batches seen
  bool cumulative;   // momentum is 1 / (*counter + 1)
  double momentum, eps;
  ChannelVector negative_slope;  // prelu's
  bool adds_last;                // the residual is added after the activation

  constexpr bool reduces() const { return batch_stats && stage != Stage::apply; }
  constexpr bool maps() const { return stage != Stage::reduce && y; }
  // Whether the running statistics depend on the counter's value.
  constexpr bool reads_counter() const {
    return counter && running_mean.data && stage != Stage::reduce &&
           (cumulative || element_bytes(running_mean.dtype) == 2 ||
            element_bytes(running_var.dtype) == 2);
  }
};

// Every output is optional.
struct Backward : Problem {
  const void* grad;
  void* grad_x;
  void* grad_residual;
  ChannelVector grad_weight, grad_bias;
  // prelu's. The gradient is written when the sums are taken: it is not among the partials.
  ChannelVector negative_slope, grad_slope;

  constexpr bool needs_sums() const {
    return grad_weight.data || grad_bias.data || grad_slope.data || (batch_stats && grad_x);
  }
  constexpr bool reduces() const {
    return stage == Stage::whole ? needs_sums() : stage == Stage::reduce;
  }
  constexpr bool maps() const { return stage != Stage::reduce && (grad_x || grad_residual); }
};

// Copies a dense tensor of `shape` into one with its last two axes swapped.
struct Transposition {
  const void* from;
  void* to;
  Shape shape;
  DType dtype;
};

}  // namespace bnext
