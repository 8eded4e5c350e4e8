# The CUDA back end's own sources, compiled as C++ against this folder's cuda/hardware.cuh.
set(cuda ${PROJECT_SOURCE_DIR}/csrc/cuda)
include_directories(BEFORE .)
add_compile_options(-O1 -Wall -Wextra -fno-strict-aliasing -ffp-contract=off)

add_library(bnext_shim STATIC
  fibres.cpp races.cpp runtime.cpp ${cuda}/backend.cpp ${cuda}/cost.cpp ${cuda}/launch.cpp
  ${cuda}/plan.cpp ${cuda}/tiling.cpp ${PROJECT_SOURCE_DIR}/csrc/cpu/plan.cpp)
set_source_files_properties(fibres.cpp races.cpp PROPERTIES COMPILE_OPTIONS -O2)

# Makes the kernels call hooks.cpp before each load and store.
option(BNEXT_CHECK_RACES "Check the emulated kernels for races; ASan needs this off" ON)
if(BNEXT_CHECK_RACES)
  target_sources(bnext_shim PRIVATE hooks.cpp)
  if(CMAKE_CXX_COMPILER_ID MATCHES Clang)
    set(instrument -fsanitize=thread -mllvm -tsan-instrument-func-entry-exit=0)
  else()
    set(instrument -fsanitize=thread --param=tsan-instrument-func-entry-exit=0)
  endif()
endif()

set_source_files_properties(${cuda}/instances.cu PROPERTIES LANGUAGE CXX)
foreach(dtype f64 f32 f16 bf16)
  add_library(bnext_shim_${dtype} OBJECT ${cuda}/instances.cu)
  target_compile_definitions(bnext_shim_${dtype} PRIVATE BNEXT_TARGET=gpu BNEXT_DTYPE=${dtype})
  target_compile_options(bnext_shim_${dtype} PRIVATE ${instrument})
  target_sources(bnext_shim PRIVATE $<TARGET_OBJECTS:bnext_shim_${dtype}>)
endforeach()

add_binding(_bnext_emulated bnext_shim)
set_target_properties(_bnext_emulated PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
