set(FEWBITS_CUDA_ARCHITECTURES auto CACHE STRING
  "A list such as 80;90, 'all', or 'auto': the GPUs of this machine, else a small default set")

# CMake's own architecture flags cannot spell 90a before 3.27, so they are written below.
set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)
string(REGEX MATCH "^[0-9]+\\.[0-9]+" toolkit ${CMAKE_CUDA_COMPILER_VERSION})

execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
string(REGEX MATCHALL "[0-9]+" known "${known}")

set(wanted ${FEWBITS_CUDA_ARCHITECTURES})
if(wanted STREQUAL auto)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE found RESULT_VARIABLE failed ERROR_QUIET TIMEOUT 30)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" found "${found}")
  string(REPLACE "." "" wanted "${found}")
  if(failed OR NOT wanted)
    set(wanted 75 80 90)
  endif()
elseif(wanted STREQUAL all)
  # Machine code runs on later minor versions too, so 80 serves 86 to 89 and 100 serves 103.
  set(wanted 75 80 90 100 120)
endif()
list(REMOVE_DUPLICATES wanted)
list(SORT wanted COMPARE NATURAL)

set(machine_code)
set(ptx)
foreach(arch IN LISTS wanted)
  if(NOT arch IN_LIST known)
    message(STATUS "fewbits: CUDA ${toolkit} has no sm_${arch}")
    continue()
  endif()
  # Hopper's own instructions need 90a, whose PTX runs nowhere else.
  if(arch EQUAL 90 AND toolkit VERSION_GREATER_EQUAL 12.0)
    list(APPEND machine_code 90a)
  else()
    list(APPEND machine_code ${arch})
    set(ptx ${arch})
  endif()
endforeach()
# A GPU newer than the toolkit still runs PTX.
if(NOT machine_code)
  set(ptx 80)
endif()
message(STATUS "fewbits: CUDA ${toolkit}, machine code for [${machine_code}], PTX for [${ptx}]")

set(flags -Xfatbin=-compress-all -Xcompiler=-Wall,-Wextra,-ffp-contract=off,-fno-exceptions)
foreach(arch IN LISTS machine_code)
  list(APPEND flags -gencode=arch=compute_${arch},code=sm_${arch})
endforeach()
if(ptx)
  list(APPEND flags -gencode=arch=compute_${ptx},code=compute_${ptx})
endif()
if(FEWBITS_WERROR)
  list(APPEND flags -Werror=all-warnings -Xcompiler=-Werror)
endif()

foreach(kind machine_code ptx)
  list(TRANSFORM ${kind} REPLACE ".+" "\\\\\"\\0\\\\\"" OUTPUT_VARIABLE quoted)
  list(JOIN quoted ", " ${kind}_json)
endforeach()
file(CONFIGURE OUTPUT build_info.h @ONLY CONTENT [[
#define FB_GPU_DESCRIPTION                                     \
  "{\"family\": \"cuda\", \"toolkit\": \"@toolkit@\", "        \
  "\"machine_code\": [@machine_code_json@], \"ptx\": [@ptx_json@]}"
]])

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cu)
fewbits_add_library(fewbits_cuda cuda${toolkit} ${sources})
set_target_properties(fewbits_cuda PROPERTIES
  CUDA_STANDARD 17 CUDA_STANDARD_REQUIRED ON CUDA_VISIBILITY_PRESET hidden
  CUDA_RUNTIME_LIBRARY Static)
target_include_directories(fewbits_cuda PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_compile_options(fewbits_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  target_link_options(fewbits_cuda PRIVATE -static-libstdc++ -static-libgcc)
endif()
