#include "cpu/validity.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "cpu/team.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace bnext::cpu {
namespace {

using Word = uint32_t;
constexpr int64_t word_bits = 32;
static_assert(word_bits == widest_pack);
static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "bits are written and read in any width");

// One bit for each of the first `count` mask bytes, up to a word.
Word flags(const uint8_t* mask, int64_t count) {
#ifdef __SSE2__
  if (count >= word_bits) {
    const auto zeros = [&](int half) {
      const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(mask) + half);
      return Word(_mm_movemask_epi8(_mm_cmpeq_epi8(bytes, _mm_setzero_si128())));
    };
    return ~(zeros(0) | zeros(1) << 16);
  }
#endif
  Word bits = 0;
  for (int64_t i = 0; i < std::min(count, word_bits); ++i) bits |= Word{mask[i] != 0} << i;
  return bits;
}

// How many of `size` bytes are `valid`, or are not, before the first that differs.
int64_t run_length(const uint8_t* mask, int64_t size, bool valid) {
  for (int64_t i = 0; i < size; i += word_bits) {
    const Word differs = flags(mask + i, size - i) ^ -Word{valid};
    if (differs) return std::min(size, i + __builtin_ctz(differs));
  }
  return size;
}

void pack_plane(const uint8_t* plane, int64_t size, Word* words) {
  for (int64_t i = 0; i < size; i += word_bits) *words++ = flags(plane + i, size - i);
}

// Writes a row that is one plane over and over. Its words repeat too.
void pack_repeated_plane(const uint8_t* plane, int64_t size, Word* words, int64_t count) {
  const int64_t period = std::min(count, size / std::gcd(size, word_bits));
  // A short plane is taken several copies at a time.
  Word first = flags(plane, size);
  for (; 2 * size <= word_bits; size *= 2) first |= first << size;
  uint64_t pending = 0;
  for (int64_t word = 0, position = 0, filled = 0; word < period;) {
    const int64_t taken = std::min(size - position, word_bits);
    pending |= uint64_t{position == 0 ? first : flags(plane + position, taken)} << filled;
    position = position + taken == size ? 0 : position + taken;
    if ((filled += taken) < word_bits) continue;
    words[word++] = Word(pending);
    pending >>= word_bits;
    filled -= word_bits;
  }
  for (int64_t done = period; done < count; done *= 2) {
    std::copy_n(words, std::min(done, count - done), words + done);
  }
}

// For rows that hold several samples.
class FoldedRows {
 public:
  explicit FoldedRows(const Layout& layout)
      : positions_(layout.columns_per_channel()),
        row_words_(ceil_div(layout.width, word_bits)),
        size_(layout.shape.per_channel()) {
    const Shape& shape = layout.shape;
    for (int64_t position = 0; position < positions_; ++position) {
      int64_t column =
          position / shape.inner * shape.channels * shape.inner + position % shape.inner;
      for (int64_t channel = 0; channel < shape.channels; ++channel, column += shape.inner) {
        if (channel == 0 || marks_.back().word != column / word_bits) {
          marks_.push_back({position, column / word_bits, 0});
        }
        marks_.back().lanes |= Word{1} << column % word_bits;
      }
    }
  }

  void pack(const uint8_t* mask, Range rows, Word* words) const {
    const int64_t end = std::min(size_, rows.end * positions_);
    for (int64_t row = rows.begin; row < rows.end;) {
      const uint8_t* first = mask + row * positions_;
      const int64_t left = end - row * positions_;
      Word* to = words + row * row_words_;
      // Padding comes in long runs.
      const int64_t alike = run_length(first, left, *first) / positions_;
      if (alike > 0) {
        std::memset(to, *first ? 0xff : 0, alike * row_words_ * sizeof(Word));
        row += alike;
        continue;
      }
      std::fill_n(to, row_words_, 0);
      for (const Mark& mark : marks_) {
        if (mark.position < left) to[mark.word] |= mark.lanes & -Word{first[mark.position] != 0};
      }
      ++row;
    }
  }

 private:
  // Some of a position's columns.
  struct Mark {
    int64_t position, word;
    Word lanes;
  };

  int64_t positions_, row_words_, size_;
  std::vector<Mark> marks_;
};

}  // namespace

ValidBits::ValidBits(const Layout& layout, const uint8_t* mask, int threads)
    : column_pitch(layout.planar || layout.columns_per_channel() > 1),
      row_pitch(round_up(layout.planar  ? layout.shape.inner
                         : column_pitch ? layout.widest_group * layout.columns_per_channel()
                                        : 1,
                         word_bits)),
      words_(mask ? (layout.planar ? layout.shape.outer : layout.rows) * row_pitch / 8 : 0) {
  if (!data()) return;
  Word* const words = static_cast<Word*>(words_.data());
  const int64_t inner = layout.shape.inner, row_words = row_pitch / word_bits;
  const Range all{0, layout.planar ? layout.shape.outer : layout.rows};
  // A second thread pays from about here.
  if (all.size() * row_words < 16384) threads = 1;

  if (layout.fold > 1) {
    const FoldedRows folded(layout);
    run_team(threads,
             [&](Team team) { folded.pack(mask, all.part(team.member, team.size), words); });
    return;
  }
  run_team(threads, [&](Team team) {
    const Range rows = all.part(team.member, team.size);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      if (!column_pitch) {
        words[row] = -Word{mask[row] != 0};
      } else if (layout.planar) {
        pack_plane(mask + row * inner, inner, words + row * row_words);
      } else {
        pack_repeated_plane(mask + row * inner, inner, words + row * row_words, row_words);
      }
    }
  });
}

Census take_census(const Shape& shape, const uint8_t* mask) {
  const int64_t size = shape.per_channel();
  Census census{mask ? 0 : size, {}};
  for (int64_t i = 0; mask && i < size; i += word_bits) {
    const Word bits = flags(mask + i, size - i);
    // The baseline has no instruction for this count, and padding spares most words it.
    if (bits) census.count += ~bits ? __builtin_popcount(bits) : word_bits;
  }
  if (census.count == 0) return census;
  // Irregular fractions, which miss the corners of images.
  constexpr double fractions[] = {0.1937, 0.5281, 0.8413};
  for (int i = 0; i < 3; ++i) {
    int64_t position = int64_t(fractions[i] * double(size));
    if (mask) position += run_length(mask + position, size - position, false);
    if (position == size) position = run_length(mask, size, false);
    census.samples[i] =
        position / shape.inner * shape.channels * shape.inner + position % shape.inner;
  }
  return census;
}

}  // namespace bnext::cpu
