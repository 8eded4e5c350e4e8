// Which positions of a batch count, in the forms that the passes need.
#pragma once

#include "cpu/memory.h"
#include "cpu/plan.h"

namespace bnext::cpu {

class Validity {
 public:
  // `mask` is (outer, inner), or null when every position counts.
  Validity(const Layout& layout, const uint8_t* mask);

  // One bit per lane, or null without a mask. The bit of a sample's position (planar) or of a row's
  // column is at row_pitch * (sample or row) + column_pitch * (position or column). column_pitch is
  // 0 where a whole row is one position; the row then has `widest_pack` equal bits.
  const uint8_t* bits() const { return static_cast<const uint8_t*>(words_.data()); }
  int64_t column_pitch, row_pitch;

  int64_t count;
  // Where channel 0 has three valid values, far apart if there are that many. Unset if count is 0.
  int64_t samples[3];

 private:
  Workspace words_;
};

}  // namespace bnext::cpu
