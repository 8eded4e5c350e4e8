// What a back end is asked to do for a max-pool that follows a batch norm.
#pragma once

#include "problem.h"

namespace bnext {

// Windows are `size` square and 2 apart, and the first starts `padding` before the image. A tap is
// a place in a window, counted along its rows.
//
// The tensors are (images, height, width, depth) in memory order. In channels-last an image is a
// sample. In planar tensors it is one channel of a sample, and its depth is 1.
struct Pooling {
  Shape shape;  // of the full-size tensor, which is not empty
  DType dtype;
  int64_t images, height, width, depth;
  int64_t pooled_height, pooled_width;  // every window holds some of the image
  int size, padding;                    // 2 and 0, 3 and 0, or 3 and 1
  // Forward takes x to the pooled output. Backward takes that output's gradient to the gradient of
  // the activation's full-size output.
  bool backward;
  const void* from;
  void* to;
  uint8_t* taps;  // of each window's maximum; forward may go without
  // For forward only.
  const void* stats;
  ActivationKind clamp;   // relu, relu6, or else identity
  double negative_slope;  // without a clamp: leaky_relu's, or 1

  // Backward works on cells: 2x2 squares, each at the top left of the window in the same place.
  constexpr int64_t cells_down() const { return (height + padding + 1) / 2; }
  constexpr int64_t cells_across() const { return (width + padding + 1) / 2; }
};

}  // namespace bnext
