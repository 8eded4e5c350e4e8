// What each instruction set's build of passes.cpp offers to backend.cpp.
#pragma once

#include "cpu/plan.h"

namespace bnext::cpu {

struct Build {
  void (*forward)(const Forward&, const Layout&, int threads);
  void (*backward)(const Backward&, const Layout&, int threads);
};

}  // namespace bnext::cpu
