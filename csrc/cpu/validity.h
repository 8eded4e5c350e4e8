// Which positions of a batch count, in the forms that the passes need. Throughout, `mask` is
// (outer, inner), or null when every position counts.
#pragma once

#include "cpu/memory.h"
#include "cpu/plan.h"

namespace bnext::cpu {

// The mask with one bit per lane. The bit of a sample's position (planar) or of a row's column is
// at row_pitch * (sample or row) + column_pitch * (position or column), where columns count from
// the start of a group of channels. column_pitch is 0 where a whole row is one position; the row
// then has `widest_pack` equal bits.
class ValidBits {
 public:
  ValidBits(const Layout& layout, const uint8_t* mask, int threads);

  const uint8_t* data() const { return static_cast<const uint8_t*>(words_.data()); }

  const int64_t column_pitch, row_pitch;

 private:
  Workspace words_;
};

struct Census {
  int64_t count;
  // Where channel 0 has three valid values, far apart if there are that many.
  int64_t samples[3];
};

Census take_census(const Shape& shape, const uint8_t* mask);

}  // namespace bnext::cpu
