// One instruction set's max-pool.
#pragma once

#include "pool_problem.h"

namespace bnext::BNEXT_TARGET {

void run_pooling(const Pooling& problem, int threads);

}  // namespace bnext::BNEXT_TARGET
