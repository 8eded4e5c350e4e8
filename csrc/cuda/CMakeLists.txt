# The planner is host code, and part of every build.
add_library(bnext_cuda STATIC cost.cpp plan.cpp tiling.cpp)
target_compile_options(bnext_cuda PRIVATE -Wall -Wextra)

if(NOT BNEXT_CUDA)
  target_sources(bnext_cuda PRIVATE absent.cpp)
  return()
endif()

set(CMAKE_CUDA_ARCHITECTURES 75)  # for CMake's own trial of the compiler
enable_language(CUDA)

# The source is the same from sm_90 on, so those targets share one PTX, which takes twice as long
# to make as their machine code does.
foreach(target IN LISTS BNEXT_CUDA_TARGETS)
  string(REGEX MATCH "[0-9]+" number ${target})
  if(number GREATER 90)
    set(number 90)
  endif()
  list(APPEND generate --generate-code=arch=compute_${number},code=${target})
endforeach()

find_package(CUDAToolkit REQUIRED)
target_sources(bnext_cuda PRIVATE backend.cpp launch.cpp runtime.cpp)
target_link_libraries(bnext_cuda PRIVATE CUDA::cudart_static)
list(JOIN BNEXT_CUDA_TARGETS ", " listed)
list(JOIN BNEXT_CUDA_TARGETS "\",\"" quoted)
set_source_files_properties(runtime.cpp PROPERTIES COMPILE_DEFINITIONS
  "BNEXT_CUDA_ARCHITECTURES=\"${listed}\";BNEXT_CUDA_ARCHITECTURE_NAMES=\"${quoted}\"")
message(STATUS "bnext: building CUDA kernels for ${listed} with ${CMAKE_CUDA_COMPILER}")

foreach(dtype f64 f32 f16 bf16)
  add_library(bnext_cuda_${dtype} OBJECT instances.cu)
  target_compile_definitions(bnext_cuda_${dtype} PRIVATE BNEXT_TARGET=gpu BNEXT_DTYPE=${dtype})
  # Without contraction, backward recomputes the forward's values to the bit.
  target_compile_options(bnext_cuda_${dtype} PRIVATE --expt-relaxed-constexpr --fmad=false
                                                     ${generate})
  set_target_properties(bnext_cuda_${dtype} PROPERTIES
    CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden CUDA_ARCHITECTURES OFF)
  target_sources(bnext_cuda PRIVATE $<TARGET_OBJECTS:bnext_cuda_${dtype}>)
endforeach()
