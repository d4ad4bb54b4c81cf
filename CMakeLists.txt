cmake_minimum_required(VERSION 3.24)
project(remotetensor LANGUAGES CXX)

if(WIN32)
  message(FATAL_ERROR "remotetensor needs a POSIX system with GCC or Clang. On Windows, use WSL.")
endif()

option(RT_PYTHON "Build the Python module" OFF)
option(RT_TESTS "Build the C++ tests and the C++ example" OFF)
option(RT_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(RT_EMULATE_AVX512 "For tests: build the avx512 ISA's 64-byte vectors from AVX2" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

add_library(rt_options INTERFACE)
target_include_directories(rt_options INTERFACE csrc)
target_link_libraries(rt_options INTERFACE Threads::Threads)
# Rounding is spelled out in the source (no contraction), and integers wrap around as torch's do.
target_compile_options(rt_options INTERFACE
  -O2 -Wall -Wextra -Wno-psabi -ffp-contract=off -fno-math-errno -fno-trapping-math -fwrapv
  -fno-strict-aliasing)
add_library(rt_quick_sanitizers INTERFACE)  # Link it after rt_options: the last flag wins.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # GCC's `rep stos` is slow to start, and every call clears a few small structures.
  target_compile_options(rt_options INTERFACE -mstringop-strategy=libcall)
endif()
if(RT_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(rt_options INTERFACE ${sanitizers} -O1 -g1)
  target_link_options(rt_options INTERFACE ${sanitizers})
  # For the kernels and the tests, which would otherwise take several times as long to build: the
  # checks left out pin every local of an unrolled loop in memory. Bounds are still checked.
  target_compile_options(rt_quick_sanitizers INTERFACE -Og -fno-sanitize-address-use-after-scope
    -fno-sanitize=null,alignment,pointer-overflow,object-size,vptr)
endif()
if(RT_EMULATE_AVX512)
  set_source_files_properties(csrc/cpu/processor.cpp PROPERTIES COMPILE_DEFINITIONS RT_EMULATE_AVX512)
endif()

file(GLOB portable_sources CONFIGURE_DEPENDS
  csrc/core/*.cpp csrc/common/*.cpp csrc/ops/*.cpp csrc/cpu/*.cpp csrc/npu/*.cpp csrc/graph/*.cpp)
add_library(rt_portable OBJECT ${portable_sources})
target_link_libraries(rt_portable PRIVATE rt_options)
# Parsing these would take a third of the time that the portable code takes to compile.
set(standard_headers <algorithm> <array> <atomic> <charconv> <chrono> <cmath> <functional> <map>
  <memory> <mutex> <numeric> <optional> <span> <sstream> <unordered_map> <variant> <vector>)
target_precompile_headers(rt_portable PRIVATE ${standard_headers})

# The backend, without Python. An inline function that several objects share is taken from the
# first, so the order runs from portable code up to the highest instruction set.
add_library(remotetensor INTERFACE)
target_link_libraries(remotetensor INTERFACE rt_options)
target_sources(remotetensor INTERFACE $<TARGET_OBJECTS:rt_portable>)

file(GLOB isa_sources CONFIGURE_DEPENDS csrc/cpu/*/*.cpp)
set_source_files_properties(csrc/cpu/kernels/tile.cpp PROPERTIES COMPILE_OPTIONS
  $<$<CXX_COMPILER_ID:GNU>:-fvect-cost-model=dynamic>)
# On aarch64, GCC's early scheduling hoists loads until the sums spill out of their registers.
set_source_files_properties(csrc/cpu/quantized/micro_kernel.cpp PROPERTIES COMPILE_OPTIONS
  $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
function(add_isa name)
  add_library(rt_${name} OBJECT ${isa_sources})
  target_link_libraries(rt_${name} PRIVATE rt_options rt_quick_sanitizers)
  target_compile_options(rt_${name} PRIVATE -DRT_ISA=${name} -falign-loops=64 ${ARGN})
  target_precompile_headers(rt_${name} PRIVATE csrc/cpu/kernels/kernels.h)
  target_sources(remotetensor INTERFACE $<TARGET_OBJECTS:rt_${name}>)
endfunction()

set(avx2_flags -mavx2 -mfma -mf16c)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_isa(neon)
else()
  add_isa(baseline)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_isa(avx2 ${avx2_flags})
  if(RT_EMULATE_AVX512)
    add_isa(avx512 ${avx2_flags} -DRT_EMULATE_AVX512)
  else()
    # GCC 12 reports the deliberately undefined operands in its own AVX-512 headers.
    add_isa(avx512 ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl
      "$<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized;-Wno-maybe-uninitialized>")
  endif()
endif()

include(csrc/cuda/library.cmake)

if(RT_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB binding_sources CONFIGURE_DEPENDS csrc/bindings/*.cpp)
  nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS ${binding_sources})
  target_link_libraries(_native PRIVATE remotetensor rt_cuda ${CMAKE_DL_LIBS})
  target_precompile_headers(_native PRIVATE <nanobind/nanobind.h> ${standard_headers})
  target_compile_options(nanobind-static PRIVATE -O2)
endif()

if(RT_TESTS)
  enable_testing()
  file(GLOB test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
  add_executable(backend_tests ${test_sources})
  target_precompile_headers(backend_tests PRIVATE tests/cpp/tensors.h)
  add_executable(standalone examples/standalone.cpp)
  foreach(program backend_tests standalone)
    target_link_libraries(${program} PRIVATE remotetensor rt_options rt_quick_sanitizers)
    add_test(NAME ${program} COMMAND ${program})
  endforeach()
  add_subdirectory(tests/cuda)
endif()
