// What each instruction set's build of passes.cpp offers to backend.cpp.
#pragma once

#include "cpu/plan.h"
#include "pool_problem.h"

namespace bnext::cpu {

struct Build {
  void (*forward)(const Forward&, const Layout&, int threads);
  void (*backward)(const Backward&, const Layout&, int threads);
  void (*pooling)(const Pooling&, int threads);
};

}  // namespace bnext::cpu
