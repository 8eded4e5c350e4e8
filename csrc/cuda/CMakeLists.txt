# The planner is host code, and part of every build.
add_library(bnext_cuda STATIC cost.cpp plan.cpp tiling.cpp)
target_compile_options(bnext_cuda PRIVATE -Wall -Wextra)

if(BNEXT_CUDA)
  include(CheckLanguage)
  # check_language compiles a trial kernel, for which every supported nvcc knows sm_75.
  set(CMAKE_CUDA_ARCHITECTURES 75)
  check_language(CUDA)
endif()
if(BNEXT_CUDA AND CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
endif()
if(NOT BNEXT_CUDA OR NOT CMAKE_CUDA_COMPILER OR CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
  message(STATUS "bnext: building without CUDA kernels, which need nvcc 12 or newer")
  target_sources(bnext_cuda PRIVATE absent.cpp)
  return()
endif()

include(architectures.cmake)
find_package(CUDAToolkit REQUIRED)
target_sources(bnext_cuda PRIVATE backend.cpp launch.cpp runtime.cpp)
target_link_libraries(bnext_cuda PRIVATE CUDA::cudart_static)
list(JOIN architecture_names ", " listed)
list(JOIN architecture_names "\",\"" quoted)
set_source_files_properties(runtime.cpp PROPERTIES COMPILE_DEFINITIONS
  "BNEXT_CUDA_ARCHITECTURES=\"${listed}\";BNEXT_CUDA_ARCHITECTURE_NAMES=\"${quoted}\"")
message(STATUS "bnext: building CUDA kernels for ${listed}")

foreach(dtype f64 f32 f16 bf16)
  add_library(bnext_cuda_${dtype} OBJECT instances.cu)
  target_compile_definitions(bnext_cuda_${dtype} PRIVATE BNEXT_TARGET=gpu BNEXT_DTYPE=${dtype})
  # Without contraction, backward recomputes the forward's values to the bit.
  target_compile_options(bnext_cuda_${dtype} PRIVATE --expt-relaxed-constexpr --fmad=false)
  set_target_properties(bnext_cuda_${dtype} PROPERTIES
    CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden CUDA_ARCHITECTURES "${architectures}")
  target_sources(bnext_cuda PRIVATE $<TARGET_OBJECTS:bnext_cuda_${dtype}>)
endforeach()
