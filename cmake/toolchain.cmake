# Finds nvcc and the files of XLA, NVSHMEM and nanobind, for CUDA `cuda_major`, first among the
# Python packages of the build environment. Each can be overridden with -D.

# Sets `result` to the path of `file` inside an installed package, or to "". Imports nothing.
function(find_in_package result package file)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
      "import importlib.util, pathlib, sys
spec = importlib.util.find_spec(sys.argv[1])
paths = [pathlib.Path(root, sys.argv[2]) for root in spec.submodule_search_locations] if spec else []
print(next((path for path in paths if path.exists()), ''))"
      ${package} ${file}
    OUTPUT_VARIABLE path OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${result} "${path}" PARENT_SCOPE)
endfunction()

set(oldest_nvcc 12.6)  # Up to 12.4, cudaLaunchKernel refuses a kernel's own pointer type.
string(CONCAT nvcc_advice
  "Set CUDACXX to such an nvcc or CUDA_HOME to its toolkit, or choose another build with "
  "JAX_EP_CUDA=13, 12 or off. A build folder keeps the nvcc that it first found.")

# PyPI has none for CUDA 12.
if(cuda_major EQUAL 13)
  find_in_package(packaged_nvcc nvidia cu13/bin/nvcc)
endif()
if(CMAKE_CUDA_COMPILER)
  list(GET CMAKE_CUDA_COMPILER 0 nvcc)
elseif(NOT "$ENV{CUDACXX}" STREQUAL "")
  # It may hold flags too, which CMake then reads for itself.
  get_filename_component(nvcc "$ENV{CUDACXX}" PROGRAM PROGRAM_ARGS flags)
else()
  if(packaged_nvcc)
    set(nvcc "${packaged_nvcc}")
  else()
    find_program(nvcc nvcc NO_CACHE NO_DEFAULT_PATH
      HINTS ENV CUDA_HOME PATHS ENV PATH ENV CUDA_PATH PATH_SUFFIXES bin)
  endif()
  if(nvcc)
    set(CMAKE_CUDA_COMPILER "${nvcc}" CACHE FILEPATH "The CUDA compiler" FORCE)
  endif()
endif()

if(nvcc)
  execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE banner ERROR_QUIET)
endif()
if(NOT "${banner}" MATCHES "release (([0-9]+)\\.[0-9]+)")
  message(FATAL_ERROR "jax_ep needs the nvcc of CUDA ${cuda_major}, and found none that runs "
    "through CUDACXX ('$ENV{CUDACXX}'), CUDA_HOME ('$ENV{CUDA_HOME}') or PATH. ${nvcc_advice}")
endif()
set(nvcc_version ${CMAKE_MATCH_1})
if(NOT CMAKE_MATCH_2 EQUAL cuda_major)
  message(FATAL_ERROR "This build of jax_ep is for CUDA ${cuda_major}, but ${nvcc} is that of CUDA "
    "${nvcc_version}. It needs the nvcc of CUDA ${cuda_major}. ${nvcc_advice}")
elseif(nvcc_version VERSION_LESS oldest_nvcc)
  message(FATAL_ERROR
    "jax_ep needs nvcc ${oldest_nvcc} or later, but ${nvcc} is ${nvcc_version}. ${nvcc_advice}")
endif()

if(nvcc STREQUAL "${packaged_nvcc}")
  # The wheels keep their libraries in lib/, where nvcc does not look.
  cmake_path(SET libraries NORMALIZE "${nvcc}/../../lib")
  set(ENV{LIBRARY_PATH} "${libraries}:$ENV{LIBRARY_PATH}")
  link_directories("${libraries}")
endif()

find_in_package(hint jaxlib include)
find_path(XLA_INCLUDE_DIR xla/ffi/api/ffi.h HINTS "${hint}" REQUIRED)
find_in_package(hint nvidia nvshmem/include)
find_path(NVSHMEM_INCLUDE_DIR nvshmem_host.h
  HINTS "${hint}" PATH_SUFFIXES nvshmem_${cuda_major} REQUIRED)
# Only the one that goes with those headers.
find_library(NVSHMEM_DEVICE_LIBRARY libnvshmem_device.a
  HINTS "${NVSHMEM_INCLUDE_DIR}/../lib" PATH_SUFFIXES nvshmem/${cuda_major} REQUIRED)
# The wheels for CUDA 12 and 13 install to the same path.
execute_process(
  COMMAND ${Python_EXECUTABLE} -I "${PROJECT_SOURCE_DIR}/jax_ep/runtime/fatbin.py"
    "${NVSHMEM_DEVICE_LIBRARY}"
  OUTPUT_VARIABLE nvshmem_cuda OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
if(nvshmem_cuda AND NOT nvshmem_cuda EQUAL cuda_major)
  message(FATAL_ERROR "This build of jax_ep is for CUDA ${cuda_major}, but "
    "${NVSHMEM_DEVICE_LIBRARY} is for CUDA ${nvshmem_cuda}. Set JAX_EP_CUDA in the environment, "
    "where pip sees it too. Without build isolation, install only nvidia-nvshmem-cu${cuda_major}.")
endif()

if(NOT DEFINED nanobind_ROOT)
  find_in_package(nanobind_ROOT nanobind cmake)
endif()
find_package(nanobind CONFIG REQUIRED)
cmake_path(GET nanobind_DIR PARENT_PATH nanobind_folder)
set(JAX_EP_LAST_CUDA ${cuda_major} CACHE INTERNAL "")
