#include "cpu/backend.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <stdexcept>

#include "cpu/build.h"
#include "cpu/memory.h"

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

std::atomic<const InstructionSet*> in_use{&builds.front()};

int64_t tensor_bytes(const Problem& problem) {
  return problem.shape.elements() * element_bytes(problem.dtype);
}

}  // namespace

void run(const Forward& problem, int threads) {
  const Layout layout = make_layout(problem.shape, problem.mask);
  if (problem.stage != Stage::reduce) {
    prefer_huge_pages(problem.y, tensor_bytes(problem));
    if (problem.gates) {
      // The bytes that no kernel writes: the last row's may be unused too.
      const int64_t written =
          std::max<int64_t>(0, layout.gate_bytes() - layout.gate_pitch() / 8 * !layout.planar);
      std::memset(problem.gates + written, 0, gate_bytes(problem.shape, problem.dtype) - written);
    }
  }
  in_use.load()->build_for(problem.dtype).forward(problem, layout, std::max(threads, 1));
}

void run(const Backward& problem, int threads) {
  prefer_huge_pages(problem.grad_x, tensor_bytes(problem));
  prefer_huge_pages(problem.grad_residual, tensor_bytes(problem));
  const Layout layout = make_layout(problem.shape, problem.mask);
  in_use.load()->build_for(problem.dtype).backward(problem, layout, std::max(threads, 1));
}

int64_t gate_bytes(const Shape& shape, DType) {
  // Kernels read a whole pack's bits at the end of a row.
  return std::max(make_layout(shape, false).gate_bytes(), make_layout(shape, true).gate_bytes()) +
         widest_pack / 8;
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
