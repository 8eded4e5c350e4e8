#include "cpu/validity.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

namespace bnext::cpu {
namespace {

using Word = uint32_t;
constexpr int64_t word_bits = 32;
static_assert(word_bits == widest_pack);
static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "bits are written and read in any width");

constexpr uint64_t low_bits = 0x0101010101010101;

// Eight mask bytes, each as 0 or 1.
uint64_t flags_at(const uint8_t* mask) {
  uint64_t bytes;
  std::memcpy(&bytes, mask, 8);
  return ((((bytes & 0x7f * low_bits) + 0x7f * low_bits) | bytes) >> 7) & low_bits;
}

int64_t count_valid(const uint8_t* mask, int64_t size) {
  int64_t count = 0, i = 0;
  for (; i + 8 <= size; i += 8) count += flags_at(mask + i) * low_bits >> 56;
  for (; i < size; ++i) count += mask[i] != 0;
  return count;
}

// The first valid position from `start` on, going round. There must be one.
int64_t next_valid(const uint8_t* mask, int64_t size, int64_t start) {
  int64_t i = start;
  while (i + 8 <= size && !flags_at(mask + i)) i += 8;
  while (i < size && !mask[i]) ++i;
  return i < size ? i : next_valid(mask, size, 0);
}

void pack_planes(const Shape& shape, const uint8_t* mask, int64_t pitch, uint8_t* bits) {
  for (int64_t sample = 0; sample < shape.outer; ++sample, mask += shape.inner, bits += pitch / 8) {
    int64_t i = 0;
    // The product gathers the eight flags in its top byte.
    for (; i + 8 <= shape.inner; i += 8)
      bits[i / 8] = flags_at(mask + i) * 0x0102040810204080 >> 56;
    std::fill(bits + i / 8, bits + pitch / 8, 0);
    for (; i < shape.inner; ++i) bits[i / 8] |= (mask[i] != 0) << i % 8;
  }
}

// For rows that hold several positions, each in several columns.
void pack_columns(const Layout& layout, const uint8_t* mask, Word* words) {
  const Shape& shape = layout.shape;
  const int64_t row_words = ceil_div(layout.width, word_bits);
  const int64_t period = layout.fold > 1
                             ? row_words
                             : std::min(row_words, shape.inner / std::gcd(shape.inner, word_bits));
  // lanes[position * period + word] marks the position's columns, which lie in spans[position].
  const int64_t positions = layout.columns_per_channel();
  std::vector<Word> lanes(positions * period);
  std::vector<Range> spans(positions, Range{period, 0});
  for (int64_t column = 0; column < std::min(layout.width, period * word_bits); ++column) {
    const int64_t position =
        column / (shape.channels * shape.inner) * shape.inner + column % shape.inner;
    const int64_t word = column / word_bits;
    lanes[position * period + word] |= Word{1} << column % word_bits;
    spans[position] = {std::min(spans[position].begin, word), word + 1};
  }

  for (int64_t row = 0; row < layout.rows; ++row, words += row_words, mask += positions) {
    const int64_t present = std::min(positions, shape.per_channel() - row * positions);
    // Padding comes in long runs, so most rows repeat the one before.
    if (row > 0 && std::memcmp(mask, mask - positions, present) == 0) {
      std::copy_n(words - row_words, row_words, words);
      continue;
    }
    std::fill_n(words, period, 0);
    for (int64_t position = 0; position < present; ++position) {
      const Word valid = -Word{mask[position] != 0};
      for (int64_t word = spans[position].begin; word < spans[position].end; ++word) {
        words[word] |= lanes[position * period + word] & valid;
      }
    }
    for (int64_t word = period; word < row_words; ++word) words[word] = words[word - period];
  }
}

}  // namespace

Validity::Validity(const Layout& layout, const uint8_t* mask)
    : column_pitch(layout.planar || layout.columns_per_channel() > 1),
      row_pitch(round_up(layout.planar  ? layout.shape.inner
                         : column_pitch ? layout.width
                                        : 1,
                         word_bits)),
      count(layout.shape.per_channel()),
      samples{},
      words_(mask ? (layout.planar ? layout.shape.outer : layout.rows) * row_pitch / 8 : 0) {
  const Shape& shape = layout.shape;
  const int64_t size = count;
  if (mask && size > 0) {
    count = count_valid(mask, size);
    Word* words = static_cast<Word*>(words_.data());
    if (layout.planar) {
      pack_planes(shape, mask, row_pitch, static_cast<uint8_t*>(words_.data()));
    } else if (column_pitch) {
      pack_columns(layout, mask, words);
    } else {
      for (int64_t row = 0; row < size; ++row) words[row] = -Word{mask[row] != 0};
    }
  }
  if (count == 0) return;
  // Irregular fractions, which miss the corners of images.
  constexpr double fractions[] = {0.1937, 0.5281, 0.8413};
  for (int i = 0; i < 3; ++i) {
    int64_t position = int64_t(fractions[i] * double(size));
    if (mask) position = next_valid(mask, size, position);
    samples[i] = position / shape.inner * shape.channels * shape.inner + position % shape.inner;
  }
}

}  // namespace bnext::cpu
