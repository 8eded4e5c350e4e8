add_library(bnext_cpu STATIC backend.cpp memory.cpp plan.cpp team.cpp transpose.cpp validity.cpp)
target_compile_options(bnext_cpu PRIVATE -O2 -Wall -Wextra)

# torch's threads are libgomp's on Linux. Clang's -fopenmp would start a second pool beside them.
if(CMAKE_CXX_COMPILER_ID MATCHES Clang AND CMAKE_SYSTEM_NAME STREQUAL Linux)
  target_link_libraries(bnext_cpu PRIVATE gomp)
else()
  find_package(OpenMP REQUIRED)
  target_link_libraries(bnext_cpu PRIVATE OpenMP::OpenMP_CXX)
endif()

# Contraction is off so that backward recomputes the forward's values to the bit.
function(add_instruction_set name)
  add_library(bnext_cpu_${name} OBJECT kernels.cpp passes.cpp pooling.cpp)
  target_compile_definitions(bnext_cpu_${name} PRIVATE BNEXT_TARGET=${name})
  target_compile_options(bnext_cpu_${name} PRIVATE -O2 -Wall -Wextra -ffp-contract=off
                                                   -fno-math-errno ${ARGN})
  target_sources(bnext_cpu PRIVATE $<TARGET_OBJECTS:bnext_cpu_${name}>)
endfunction()

# These lists match `builds` in backend.cpp.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_instruction_set(neon)
else()
  add_instruction_set(baseline)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  # The generic tuning of older GCCs splits unaligned 256-bit accesses.
  set(avx2 -mavx2 -mfma -mf16c -mtune=skylake)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(avx2 ${avx2})
  add_instruction_set(avx512 ${avx512})
  add_instruction_set(avx512_bf16 ${avx512} -mavx512bf16)
endif()
