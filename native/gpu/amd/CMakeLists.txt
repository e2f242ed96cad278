# The portable kernels through HIP. Clang is driven as the C++ compiler, because CMake's own HIP
# language needs a whole ROCm installation where this needs only headers and two libraries.
set(FEWBITS_ROCM_ARCHITECTURES all CACHE STRING "A list such as gfx942;gfx1100, or 'all'")

set(roots ${FEWBITS_ROCM_PATH} $ENV{ROCM_PATH} /opt/rocm)
find_path(FEWBITS_HIP_INCLUDE hip/hip_version.h HINTS ${roots} PATH_SUFFIXES include REQUIRED)
cmake_path(GET FEWBITS_HIP_INCLUDE PARENT_PATH root)
find_library(FEWBITS_HIP_RUNTIME amdhip64 HINTS ${root}
  PATH_SUFFIXES lib lib64 lib/x86_64-linux-gnu REQUIRED)
file(READ ${FEWBITS_HIP_INCLUDE}/hip/hip_version.h header)
string(REGEX MATCH "HIP_VERSION_MAJOR +([0-9]+).*HIP_VERSION_MINOR +([0-9]+)" _ "${header}")
set(toolkit ${CMAKE_MATCH_1}.${CMAKE_MATCH_2})

enable_language(CXX)
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  message(FATAL_ERROR "fewbits: the ROCm library needs Clang, not ${CMAKE_CXX_COMPILER}. "
                      "Set CXX to ROCm's amdclang++.")
endif()

set(targets ${FEWBITS_ROCM_ARCHITECTURES})
if(targets STREQUAL all AND toolkit VERSION_GREATER_EQUAL 7.0)
  set(targets gfx908 gfx90a gfx942 gfx950 gfx10-3-generic gfx11-generic gfx12-generic)
elseif(targets STREQUAL all)
  # A library of ROCm 6 may meet a runtime before 6.4, which reads no generic code.
  set(targets gfx908 gfx90a gfx942 gfx1030 gfx1100 gfx1101 gfx1102)
  if(toolkit VERSION_GREATER_EQUAL 6.4)
    list(APPEND targets gfx1150 gfx1151 gfx1200 gfx1201)
  endif()
endif()

# One generic target serves a whole family, as LLVM's guide to AMDGPU lists them.
set(gfx10-3-generic gfx1030 gfx1031 gfx1032 gfx1033 gfx1034 gfx1035 gfx1036)
set(gfx11-generic gfx1100 gfx1101 gfx1102 gfx1103 gfx1150 gfx1151 gfx1152 gfx1153)
set(gfx12-generic gfx1200 gfx1201)
set(machine_code)
set(code_version 5) # every runtime of ROCm 6 reads it
foreach(target IN LISTS targets)
  if(DEFINED ${target})
    list(APPEND machine_code ${${target}})
    set(code_version 6)
  else()
    list(APPEND machine_code ${target})
  endif()
endforeach()
message(STATUS "fewbits: ROCm ${toolkit}, machine code for [${machine_code}]")

# HIP's __fmul_rn and __fadd_rn are plain operators, which only -ffp-contract=off keeps apart.
# The runtime's header comes first, as under nvcc.
list(TRANSFORM targets PREPEND --offload-arch= OUTPUT_VARIABLE flags)
list(APPEND flags -xhip --rocm-path=${root} --hip-version=${toolkit}
  -mcode-object-version=${code_version} --include=hip/hip_runtime.h -ffp-contract=off
  -fno-gpu-flush-denormals-to-zero -fno-exceptions -Wall -Wextra)
# The occupancy that a kernel asks for is NVIDIA's, and may not fit in AMD's shared memory.
list(APPEND flags -Wno-pass-failed)
if(FEWBITS_ROCM_DEVICE_LIBS)
  list(APPEND flags --rocm-device-lib-path=${FEWBITS_ROCM_DEVICE_LIBS})
endif()
if(FEWBITS_WERROR)
  list(APPEND flags -Werror)
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${FEWBITS_NATIVE}/gpu/*.cu)
list(FILTER sources EXCLUDE REGEX "/nvidia/[^/]*$")
set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX)
fewbits_add_library(fewbits_rocm rocm${toolkit} ${sources})
fewbits_describe_gpu(fewbits_rocm rocm ${toolkit} "${machine_code}" "")
set_target_properties(fewbits_rocm PROPERTIES
  CXX_STANDARD 17 CXX_STANDARD_REQUIRED ON CXX_VISIBILITY_PRESET hidden)
if(toolkit VERSION_GREATER_EQUAL 6.2)
  # The targets' code is much alike, and is compressed as one. Runtimes read this format from 6.2.
  list(APPEND flags --offload-compress)
  set_target_properties(fewbits_rocm PROPERTIES
    RULE_LAUNCH_COMPILE "env COMPRESSED_BUNDLE_FORMAT_VERSION=2")
endif()
target_compile_definitions(fewbits_rocm PRIVATE FB_HIP __HIP_PLATFORM_AMD__)
target_compile_options(fewbits_rocm PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${flags}>")
target_link_libraries(fewbits_rocm PRIVATE ${FEWBITS_HIP_RUNTIME})
# What the runtime itself links to need not be on the machine that builds.
target_link_options(fewbits_rocm PRIVATE
  -static-libstdc++ -static-libgcc LINKER:--allow-shlib-undefined)
