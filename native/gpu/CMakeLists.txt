set(FEWBITS_CUDA_ARCHITECTURES auto CACHE STRING
  "A list such as 80;90, 'all', 'native' (this machine's GPUs), or 'auto' (those, else the usual)")
option(FEWBITS_CUDA_PTX "Keep PTX too, for GPUs that get no machine code" ON)
set(FEWBITS_CUDA_THROUGH_HIP "" CACHE PATH
  "For testing the ROCm source on an NVIDIA GPU: the folder that holds HIP's hip/ headers")

# CMake's own architecture flags cannot spell 90a before 3.27, so they are written below.
set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)
string(REGEX MATCH "^[0-9]+\\.[0-9]+" toolkit ${CMAKE_CUDA_COMPILER_VERSION})
if(toolkit VERSION_LESS 11.8)
  if(NOT FEWBITS_CUDA STREQUAL AUTO)
    message(FATAL_ERROR "fewbits: nvcc is of CUDA ${toolkit}, but 11.8 or later is needed.")
  endif()
  message(WARNING "fewbits: CUDA ${toolkit} is older than 11.8, so no CUDA library is built.")
  return()
endif()

execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
string(REGEX MATCHALL "[0-9]+" known "${known}")

# Machine code runs on later minor versions too, so 80 serves 86 and 89, and 100 serves 103.
# Each takes about a minute to compile, so by default the GPUs after Hopper get only PTX.
set(usual 75 80 90)
set(jetsons)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  set(jetsons 87 110) # Orin and Thor, which need their own
endif()

set(wanted ${FEWBITS_CUDA_ARCHITECTURES})
if(wanted MATCHES "^(auto|native)$")
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE found RESULT_VARIABLE failed ERROR_QUIET TIMEOUT 30)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" found "${found}")
  string(REPLACE "." "" wanted "${found}")
  if((failed OR NOT wanted) AND FEWBITS_CUDA_ARCHITECTURES STREQUAL native)
    if(NOT FEWBITS_CUDA STREQUAL AUTO)
      message(FATAL_ERROR "fewbits: the architectures are 'native', but nvidia-smi shows no GPU.")
    endif()
    message(STATUS "fewbits: nvidia-smi shows no GPU, so no CUDA library is built")
    return()
  elseif(failed OR NOT wanted)
    set(wanted ${usual} ${jetsons})
  endif()
elseif(wanted STREQUAL all)
  set(wanted 60 70 ${usual} 100 120 ${jetsons})
endif()
list(REMOVE_DUPLICATES wanted)
list(SORT wanted COMPARE NATURAL)

set(machine_code)
set(code)
set(ptx)
foreach(arch IN LISTS wanted)
  if(arch MATCHES "^([0-9]+)-virtual$")
    set(only_ptx ${CMAKE_MATCH_1})
    continue()
  elseif(NOT arch IN_LIST known)
    message(STATUS "fewbits: CUDA ${toolkit} has no sm_${arch}")
    continue()
  endif()
  # Hopper's own instructions need 90a, whose PTX runs nowhere else.
  if(arch EQUAL 90 AND toolkit VERSION_GREATER_EQUAL 12.0)
    list(APPEND machine_code 90a)
    list(APPEND code -gencode=arch=compute_90a,code=sm_90a)
    continue()
  endif()
  # The source is the same for all GPUs after Hopper, so they share the first one's PTX.
  if(NOT ptx GREATER_EQUAL 100)
    set(ptx ${arch})
  endif()
  list(APPEND machine_code ${arch})
  list(APPEND code -gencode=arch=compute_${ptx},code=sm_${arch})
endforeach()
# A GPU newer than the toolkit still runs PTX.
if(only_ptx)
  set(ptx ${only_ptx})
elseif(NOT machine_code)
  set(ptx 80)
elseif(NOT FEWBITS_CUDA_PTX)
  set(ptx)
endif()
if(ptx)
  list(APPEND code -gencode=arch=compute_${ptx},code=compute_${ptx})
endif()
message(STATUS "fewbits: CUDA ${toolkit}, machine code for [${machine_code}], PTX for [${ptx}]")

set(flags -Xfatbin=-compress-all)
if(MSVC)
  # Not /Zc:__cplusplus: cuda.h would align tensor maps to 128, which MSVC refuses in an argument.
  list(APPEND flags -Xcompiler=/fp:precise,/utf-8,/permissive-,/bigobj -DNOMINMAX)
else()
  list(APPEND flags -Xcompiler=-Wall,-Wextra,-ffp-contract=off,-fno-exceptions)
  # Each pass over each file parses <cmath>. This leaves out libstdc++'s Bessel functions and kin.
  list(APPEND flags -D_GLIBCXX_BITS_SPECFUN_H)
endif()
if(toolkit VERSION_LESS 13.0)
  list(APPEND flags -Wno-deprecated-gpu-targets)
elseif(NOT FEWBITS_CUDA_ARCHITECTURES MATCHES "^(auto|native)$")
  # For wheels, as it is slow. Only from CUDA 13 on can every driver of the major version unpack it.
  list(APPEND flags --compress-mode=size)
endif()
if(FEWBITS_WERROR AND NOT MSVC)
  list(APPEND flags -Werror=all-warnings -Xcompiler=-Werror)
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cu)
if(FEWBITS_CUDA_THROUGH_HIP)
  list(FILTER sources EXCLUDE REGEX "/nvidia/[^/]*$")
  list(APPEND flags -DFB_HIP -D__HIP_PLATFORM_NVIDIA__ -isystem=${FEWBITS_CUDA_THROUGH_HIP})
elseif(toolkit VERSION_LESS 12.0)
  list(FILTER sources EXCLUDE REGEX "/nvidia/[^/]*(wgmma|tensor_map)[^/]*$")
endif()

set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS "${code}")
# The kernels in nvidia/ need sm_75, and the kernel table never picks one for an older GPU.
list(FILTER code EXCLUDE REGEX "compute_(5.|6.|7[0-4]),")
if(NOT code)
  set(code -gencode=arch=compute_75,code=compute_75)
endif()
file(GLOB tensor_core_sources nvidia/*.cu)
set_source_files_properties(${tensor_core_sources} PROPERTIES COMPILE_OPTIONS "${code}")
# sm_89 runs the code of sm_80, but for FP8 tensor cores it needs its own.
if(80 IN_LIST machine_code AND NOT 89 IN_LIST machine_code AND toolkit VERSION_GREATER_EQUAL 12.4)
  set_property(SOURCE nvidia/gemm8_mma.cu APPEND PROPERTY
    COMPILE_OPTIONS -gencode=arch=compute_89,code=sm_89)
endif()
if(90a IN_LIST machine_code)
  file(GLOB hopper_sources nvidia/*wgmma*.cu) # their kernels are empty on any other GPU
  set_source_files_properties(${hopper_sources} PROPERTIES
    COMPILE_OPTIONS -gencode=arch=compute_90a,code=sm_90a)
endif()

fewbits_add_library(fewbits_cuda cuda${toolkit} ${sources})
set_target_properties(fewbits_cuda PROPERTIES
  CUDA_STANDARD 17 CUDA_STANDARD_REQUIRED ON CUDA_VISIBILITY_PRESET hidden
  CUDA_RUNTIME_LIBRARY Static MSVC_RUNTIME_LIBRARY MultiThreaded)
fewbits_describe_gpu(fewbits_cuda cuda ${toolkit} "${machine_code}" "${ptx}")
if(NOT FEWBITS_CUDA_THROUGH_HIP)
  set_property(SOURCE ../common/layers.c APPEND PROPERTY COMPILE_DEFINITIONS FB_FUSES_ROUNDING)
endif()
target_compile_options(fewbits_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  target_link_options(fewbits_cuda PRIVATE -static-libstdc++ -static-libgcc)
endif()
