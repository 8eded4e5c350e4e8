// The limits of some real cards, to plan for them and emulate them where they are absent.
#pragma once

#include <string_view>

#include "cuda/plan.h"

namespace bnext::cuda {

// Null for an unknown name.
inline const Limits* find_card(std::string_view name) {
  constexpr int KiB = 1 << 10, MiB = 1 << 20;
  static constexpr struct {
    std::string_view name;
    Limits limits;
  } cards[] = {
      {"T4", {40, 64 * KiB, 64 * KiB, 4 * MiB, 1, true, max_block_threads}},
      {"A100", {108, 164 * KiB, 163 * KiB, 40 * MiB, 1, true, max_block_threads}},
      {"RTX 4090", {128, 100 * KiB, 99 * KiB, 72 * MiB, 1, true, max_block_threads}},
      {"RTX 5090", {170, 100 * KiB, 99 * KiB, 96 * MiB, 8, true, max_block_threads}},
      {"H100", {132, 228 * KiB, 227 * KiB, 50 * MiB, 16, true, max_block_threads}},
  };
  for (const auto& card : cards) {
    if (card.name == name) return &card.limits;
  }
  return nullptr;
}

}  // namespace bnext::cuda
