# Defines rt_cuda: the CUDA device, or a stand-in that says why it is absent.
set(RT_CUDA AUTO CACHE STRING "Build the CUDA device: ON, OFF, or AUTO if a GPU and nvcc 12 or later work")
set(RT_CUDA_ARCHITECTURES "80-real;90" CACHE STRING "In the form of CMake's CUDA_ARCHITECTURES")

string(TOUPPER "${RT_CUDA}" cuda_choice)
set(with_cuda ${cuda_choice})
if(cuda_choice STREQUAL "AUTO")
  set(with_cuda OFF)
  # It comes with the driver, and fails without a GPU.
  execute_process(COMMAND nvidia-smi --list-gpus RESULT_VARIABLE no_gpu OUTPUT_QUIET ERROR_QUIET TIMEOUT 60)
  if(no_gpu STREQUAL "0")
    include(CheckLanguage)
    check_language(CUDA)
    set(with_cuda ${CMAKE_CUDA_COMPILER})
  endif()
endif()
if(with_cuda)
  set(CMAKE_CUDA_ARCHITECTURES ${RT_CUDA_ARCHITECTURES})
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
    if(NOT cuda_choice STREQUAL "AUTO")
      message(FATAL_ERROR "The CUDA device needs nvcc 12 or later")
    endif()
    set(with_cuda OFF)
  endif()
endif()

file(GLOB cuda_kernel_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/kernels/*.cu)
file(GLOB cuda_host_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.cpp)
list(FILTER cuda_host_sources EXCLUDE REGEX "absent[.]cpp$")

if(NOT with_cuda)
  message(STATUS "Building without the CUDA device: RT_CUDA=ON asks for it")
  add_library(rt_cuda STATIC ${CMAKE_CURRENT_LIST_DIR}/absent.cpp ${CMAKE_CURRENT_LIST_DIR}/support.cpp)
  target_link_libraries(rt_cuda PRIVATE rt_options)
  return()
endif()

find_package(CUDAToolkit REQUIRED)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)  # CMake knows it only from 3.25.2 on.
add_library(rt_cuda_kernels OBJECT ${cuda_kernel_sources})
target_include_directories(rt_cuda_kernels PRIVATE csrc)
set_target_properties(rt_cuda_kernels PROPERTIES CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden)
# No contraction, as on the CPU. The host code here only plans launches. Warning 445 is about
# lambdas with a template parameter and no others, which C++20 allows.
target_compile_options(rt_cuda_kernels PRIVATE
  --expt-relaxed-constexpr -fmad=false -diag-suppress=445 -Xcompiler=-O1,-fno-strict-aliasing)

add_library(rt_cuda STATIC ${cuda_host_sources} $<TARGET_OBJECTS:rt_cuda_kernels>)
string(REPLACE ";" ", " architecture_names "${RT_CUDA_ARCHITECTURES}")
target_compile_definitions(rt_cuda PRIVATE RT_CUDA_ARCHITECTURES="${architecture_names}")
target_link_libraries(rt_cuda PRIVATE rt_options PUBLIC CUDA::cudart_static)
# Our runtime's names stay private, so that they never bind to the other version that torch loads.
target_link_options(rt_cuda INTERFACE LINKER:--exclude-libs,ALL)
