cmake_minimum_required(VERSION 3.24)
project(bnext LANGUAGES CXX)

# setup.py chooses the first two, and the CUDA compiler.
option(BNEXT_CUDA "Build the CUDA kernels" OFF)
set(BNEXT_CUDA_TARGETS "sm_90;compute_90" CACHE STRING "Machine code, and PTX up to compute_90")
option(BNEXT_EMULATE "Build _bnext_emulated, which runs the CUDA kernels on the CPU, for tests" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
include_directories(csrc)

function(add_binding name)
  file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/csrc/binding/*.cpp)
  pybind11_add_module(${name} NO_EXTRAS ${sources})
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)  # parse pybind11 once
  target_compile_definitions(${name} PRIVATE BNEXT_MODULE=${name})
  target_compile_options(${name} PRIVATE -Wall -Wextra -O2)
  target_link_libraries(${name} PRIVATE ${ARGN})
endfunction()

if(BNEXT_EMULATE)
  add_subdirectory(tests/shim)
else()
  add_subdirectory(csrc/cpu)
  add_subdirectory(csrc/cuda)
  add_binding(_bnext bnext_cpu bnext_cuda)
endif()
