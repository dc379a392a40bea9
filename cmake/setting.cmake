# Sets `cuda_major` to 13 or 12, or to "" for a build without kernels. pyproject.toml reads the
# environment variable in the same way, to choose the build requirements.

set(JAX_EP_CUDA ON CACHE STRING "13, 12 or OFF. ON leaves it to the environment variable.")

function(normalize result text)
  string(STRIP "${text}" text)
  string(TOLOWER "${text}" text)
  set(${result} "${text}" PARENT_SCOPE)
endfunction()

normalize(defined "${JAX_EP_CUDA}")
normalize(exported "$ENV{JAX_EP_CUDA}")
if(NOT exported MATCHES "^(12|13|off)?$")
  message(FATAL_ERROR
    "The environment variable JAX_EP_CUDA must be 13, 12 or off; got '$ENV{JAX_EP_CUDA}'.")
endif()

if(defined MATCHES "^(12|13)$")
  set(cuda_major ${defined})
elseif(NOT defined)
  set(cuda_major "")
elseif(NOT defined MATCHES "^(on|1|true|yes|y)$")
  message(FATAL_ERROR "JAX_EP_CUDA must be 13, 12, ON or OFF; got '${JAX_EP_CUDA}'.")
elseif(exported STREQUAL "off")
  set(cuda_major "")
elseif(exported)
  set(cuda_major ${exported})
elseif(JAX_EP_LAST_CUDA)  # The build tool may run CMake again, from another shell.
  set(cuda_major ${JAX_EP_LAST_CUDA})
elseif(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  set(cuda_major 13)
endif()

if(cuda_major AND NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "JAX_EP_CUDA asks for the kernels, which need Linux. Unset it, or set it to off.")
endif()
