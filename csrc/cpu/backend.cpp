#include "cpu/backend.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <stdexcept>

#include "cpu/build.h"

namespace bnext {
// clang-format off
namespace avx512_bf16 { extern const cpu::Build build; }
namespace avx512 { extern const cpu::Build build; }
namespace avx2 { extern const cpu::Build build; }
namespace baseline { extern const cpu::Build build; }
namespace neon { extern const cpu::Build build; }
// clang-format on
}  // namespace bnext

namespace bnext::cpu {
namespace {

struct InstructionSet {
  const char* name;
  const Build* build;
  // The bf16 extension changes one conversion, so its build holds the bfloat16 kernels alone.
  const Build* bf16_build = build;

  const Build& build_for(DType dtype) const { return *(dtype == DType::bf16 ? bf16_build : build); }
};

// Best first.
const std::vector<InstructionSet> builds = [] {
  std::vector<InstructionSet> usable;
#ifdef __x86_64__
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA has F16C, which older compilers cannot ask about.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                          __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (has_avx512 && __builtin_cpu_supports("avx512bf16")) {
    usable.push_back({"avx512_bf16", &avx512::build, &avx512_bf16::build});
  }
  if (has_avx512) usable.push_back({"avx512", &avx512::build});
  if (has_avx2) usable.push_back({"avx2", &avx2::build});
#endif
#ifdef __aarch64__
  usable.push_back({"neon", &neon::build});
#else
  usable.push_back({"baseline", &baseline::build});
#endif
  return usable;
}();

// Kernels read a whole pack's bits at the end of a row.
constexpr int64_t spare_gate_bytes = widest_pack / 8;

std::atomic<const InstructionSet*> in_use{&builds.front()};

}  // namespace

void run(const Forward& problem, int threads) {
  const bool only_maps = !problem.batch_stats && !problem.residual && !problem.gates;
  const Layout layout = make_layout(problem.shape, problem.dtype, only_maps);
  if (problem.gates && problem.shape.elements() > 0) {
    // No kernel writes the spare bytes at the end, or those past the end of a short last row.
    const int64_t last_row = layout.fold > 1 ? layout.gate_pitch() / 8 : 0;
    std::memset(problem.gates + layout.gate_bytes() - last_row, 0, last_row + spare_gate_bytes);
  }
  in_use.load()->build_for(problem.dtype).forward(problem, layout, std::max(threads, 1));
}

void run(const Backward& problem, int threads) {
  const Layout layout = make_layout(problem.shape, problem.dtype);
  in_use.load()->build_for(problem.dtype).backward(problem, layout, std::max(threads, 1));
}

void run(const Pooling& problem, int threads) {
  in_use.load()->build_for(problem.dtype).pooling(problem, std::max(threads, 1));
}

int64_t gate_bytes(const Shape& shape, DType dtype) {
  return make_layout(shape, dtype).gate_bytes() + spare_gate_bytes;
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : builds) names.push_back(set.name);
  return names;
}

std::string instruction_set() { return in_use.load()->name; }

void use_instruction_set(const std::string& name) {
  std::string names;
  for (const InstructionSet& set : builds) {
    if (name == set.name) return in_use.store(&set);
    names += (names.empty() ? "" : ", ") + std::string(set.name);
  }
  throw std::invalid_argument("instruction set '" + name +
                              "' is not one that this processor can run: choose from " + names);
}

}  // namespace bnext::cpu
