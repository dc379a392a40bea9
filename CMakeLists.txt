cmake_minimum_required(VERSION 3.25)
project(jax_ep LANGUAGES NONE)

option(JAX_EP_DRIVERS "Also build the native GPU tests and benchmark driver" OFF)
include(cmake/setting.cmake)
if(NOT cuda_major)
  return()
endif()
enable_language(CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
include(cmake/toolchain.cmake)
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  # The PTX serves GPUs that none of the machine code fits, with the vector-load kernels,
  # within one NVLink domain.
  set(CMAKE_CUDA_ARCHITECTURES 80 90-real)
  if(nvcc_version VERSION_GREATER_EQUAL 12.8)
    list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real)
  endif()
endif()
message(STATUS "jax_ep: nvcc ${nvcc_version}, for architectures ${CMAKE_CUDA_ARCHITECTURES}")
enable_language(CUDA)

# Keeps this machine's folders out of __FILE__. The flags are in a file, because nvcc would cut them
# at any space.
set(prefix_maps ${PROJECT_SOURCE_DIR} ${PROJECT_BINARY_DIR} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES}
  ${Python_INCLUDE_DIRS} ${XLA_INCLUDE_DIR} ${NVSHMEM_INCLUDE_DIR} ${nanobind_folder})
list(TRANSFORM prefix_maps REPLACE "(.+)" "\"-ffile-prefix-map=\\1=.\"\n")
file(WRITE "${CMAKE_BINARY_DIR}/prefix_maps.txt" ${prefix_maps})
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--compiler-options=>@prefix_maps.txt")

add_library(options INTERFACE)
target_include_directories(options INTERFACE ${PROJECT_SOURCE_DIR})
target_include_directories(options SYSTEM INTERFACE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(options INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--threads=0>")
if(nvcc_version VERSION_LESS 12.9)
  # Only device code includes it, but the host code that older nvccs generate names its variables.
  target_compile_options(options INTERFACE "$<$<COMPILE_LANGUAGE:CUDA>:--pre-include=cuda/atomic>")
endif()

set(kernel_sources
  xla_ffi/kernels/combine.cu
  xla_ffi/kernels/combine_grad.cu
  xla_ffi/kernels/device.cu
  xla_ffi/kernels/dispatch.cu
  xla_ffi/kernels/handshake.cu
  xla_ffi/kernels/low_latency.cu
  xla_ffi/kernels/plan.cu)
add_library(kernels STATIC
  ${kernel_sources}
  xla_ffi/kernels/yardsticks.cu
  xla_ffi/protocol/operations.cc
  xla_ffi/protocol/report.cc
  xla_ffi/protocol/shape.cc
  xla_ffi/protocol/tuning.cc
  xla_ffi/runtime/network_library.cc
  xla_ffi/runtime/peer_access.cc
  xla_ffi/runtime/preload.cc
  xla_ffi/runtime/recovery.cc
  xla_ffi/runtime/session.cc
  xla_ffi/runtime/workspace.cc)
target_link_libraries(kernels PUBLIC options ${CMAKE_DL_LIBS})
# See preload.cc.
target_link_options(kernels INTERFACE "LINKER:--wrap=__cudaRegisterFunction")

# The same kernels once more, for groups that span NVLink domains.
add_library(network_kernels OBJECT ${kernel_sources} xla_ffi/network/exports.cu)
set_target_properties(network_kernels PROPERTIES CUDA_SEPARABLE_COMPILATION ON)
target_compile_definitions(network_kernels PUBLIC JAX_EP_WITH_NETWORK)
# Functions that are not inlined must fit the registers that a block of 16 warps leaves to a thread.
target_compile_options(network_kernels PUBLIC --maxrregcount=128)
target_link_libraries(network_kernels PUBLIC options)

# Links them to a source that defines protocol/network.h.
function(add_network_library name source)
  add_library(${name} MODULE ${source})
  # Linked as CUDA, it would be expected to find the runtime unaided, which PyPI's nvcc does not.
  set_target_properties(${name} PROPERTIES CUDA_SEPARABLE_COMPILATION ON LINKER_LANGUAGE CXX)
  target_link_libraries(${name} PRIVATE network_kernels)
  target_link_options(${name} PRIVATE "$<HOST_LINK:LINKER:--exclude-libs=ALL>")
  # The paths that nvlink records can be blanked only in code that is not compressed.
  target_link_options(${name} PRIVATE "$<DEVICE_LINK:--no-compress>")
  add_custom_command(TARGET ${name} POST_BUILD VERBATIM COMMAND
    "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/cmake/blank_link_paths.py" $<TARGET_FILE:${name}>)
endfunction()

# NVSHMEM's host library is found and loaded at run time, before this one.
add_network_library(jax_ep_network xla_ffi/network/nvshmem.cu)
target_include_directories(jax_ep_network SYSTEM PRIVATE ${NVSHMEM_INCLUDE_DIR})
target_link_libraries(jax_ep_network PRIVATE ${NVSHMEM_DEVICE_LIBRARY})

# Its instructions exist on Hopper alone, so it is built for that whatever the architectures are.
add_library(matmul STATIC
  xla_ffi/matmul/launch.cu
  xla_ffi/matmul/matmul.cu
  xla_ffi/matmul/quantize.cu
  xla_ffi/matmul/scaled.cu)
set_target_properties(matmul PROPERTIES CUDA_ARCHITECTURES 90a-real)
target_link_libraries(matmul PUBLIC kernels)

add_library(handlers OBJECT xla_ffi/handlers/handlers.cc xla_ffi/handlers/matmul_handlers.cc)
target_include_directories(handlers SYSTEM PUBLIC ${XLA_INCLUDE_DIR})
target_link_libraries(handlers PUBLIC kernels matmul)

# A top-level module, so that it is found when a source checkout shadows the installed package.
nanobind_add_module(_jax_ep_native NOMINSIZE NB_SUPPRESS_WARNINGS
  xla_ffi/module.cc
  xla_ffi/runtime/ah_hook.cc
  xla_ffi/runtime/driver.cc
  xla_ffi/runtime/jump_slot.cc
  xla_ffi/runtime/nvshmem.cc
  xla_ffi/runtime/qp_hook.cc)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS jax_ep/_version.py)
file(STRINGS jax_ep/_version.py version_line REGEX "^__version__")
string(REGEX MATCH "\"[^\"]+\"" version "${version_line}")
list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
target_compile_definitions(_jax_ep_native PRIVATE
  JAX_EP_VERSION=${version} "JAX_EP_ARCHITECTURES=\"${architectures}\"")
target_include_directories(_jax_ep_native SYSTEM PRIVATE ${NVSHMEM_INCLUDE_DIR})
target_link_libraries(_jax_ep_native PRIVATE handlers)
# Keeps our static CUDA runtime apart from the one that JAX loads.
target_link_options(_jax_ep_native PRIVATE "LINKER:--exclude-libs,ALL")
install(TARGETS _jax_ep_native jax_ep_network LIBRARY DESTINATION .)

if(JAX_EP_DRIVERS)
  add_network_library(jax_ep_loopback tests/native/loopback.cu)
  add_library(gpu_rig STATIC tests/native/gpu_rig.cc)
  add_dependencies(gpu_rig jax_ep_loopback)
  target_link_libraries(gpu_rig PUBLIC kernels)
  add_executable(protocol_test tests/native/protocol_test.cc)
  add_executable(native_driver benchmarks/native_driver.cc)
  target_link_libraries(protocol_test PRIVATE gpu_rig)
  target_link_libraries(native_driver PRIVATE gpu_rig)
  add_executable(one_process_test tests/native/one_process_test.cc)
  target_link_libraries(one_process_test PRIVATE handlers)
endif()
