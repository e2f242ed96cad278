cmake_minimum_required(VERSION 3.24)
project(fewbits LANGUAGES NONE)

option(FEWBITS_CPU "Build the CPU library" ON)
set(FEWBITS_CUDA AUTO CACHE STRING "Build the CUDA library: ON, OFF, or AUTO if nvcc is found")
option(FEWBITS_ROCM "Build the ROCm library; the C++ compiler must be Clang" OFF)
option(FEWBITS_XPU "Build the XPU library; the C++ compiler must be icpx" OFF)
option(FEWBITS_WERROR "Treat compiler warnings as errors" OFF)
set(FEWBITS_PREBUILT "" CACHE STRING "A folder of libraries to install, in place of building any")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(FEWBITS_NATIVE ${PROJECT_SOURCE_DIR}/native)
set(FEWBITS_LIBRARY_DIR fewbits/_lib)
file(GLOB FEWBITS_HEADERS ${FEWBITS_NATIVE}/include/*.h)
install(FILES ${FEWBITS_HEADERS} DESTINATION ${FEWBITS_LIBRARY_DIR})

if(FEWBITS_PREBUILT)
  cmake_path(ABSOLUTE_PATH FEWBITS_PREBUILT)
  file(GLOB libraries ${FEWBITS_PREBUILT}/libfewbits_*)
  if(NOT libraries)
    message(FATAL_ERROR "fewbits: ${FEWBITS_PREBUILT} holds no library: see docs/wheels.md.")
  endif()
  install(PROGRAMS ${libraries} DESTINATION ${FEWBITS_LIBRARY_DIR})
  return()
endif()

enable_language(C)
file(GLOB FEWBITS_COMMON_SOURCES CONFIGURE_DEPENDS ${FEWBITS_NATIVE}/common/*.c)

# The formats are defined in rounded steps, so the compiler may not fuse them.
if(MSVC)
  set(FEWBITS_C_FLAGS /fp:precise /utf-8)
else()
  set(FEWBITS_C_FLAGS -Wall -Wextra -ffp-contract=off -ffunction-sections)
  if(FEWBITS_WERROR)
    list(APPEND FEWBITS_C_FLAGS -Werror)
  endif()
endif()

# Exports the functions that these headers declare. MSVC has no visibility to push, and cffi could
# not parse a macro on each one.
function(fewbits_export_for_msvc target)
  set(text "EXPORTS\n")
  foreach(header IN LISTS ARGN)
    file(READ ${header} declarations)
    string(REGEX MATCHALL "\n[a-z][a-z0-9_ *]* fb_[a-z0-9_]+\\(" found "${declarations}")
    list(TRANSFORM found REPLACE ".* (fb_.*)\\(" "  \\1\n")
    string(APPEND text ${found})
  endforeach()
  file(CONFIGURE OUTPUT exports.def CONTENT "${text}")
  target_sources(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/exports.def)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ARGN})
endfunction()

# Adds libfewbits_<name>. It exports the shared entry points, and any in FEWBITS_OWN_HEADER.
function(fewbits_add_library target name)
  set(kind MODULE)
  if(APPLE)
    set(kind SHARED) # a module would be a bundle, which Zig cannot link
  endif()
  add_library(${target} ${kind} ${FEWBITS_COMMON_SOURCES} ${ARGN})
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME fewbits_${name} PREFIX lib
    C_STANDARD 11 C_STANDARD_REQUIRED ON C_VISIBILITY_PRESET hidden)
  target_include_directories(${target} PRIVATE ${FEWBITS_NATIVE} ${FEWBITS_NATIVE}/include)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:C>:${FEWBITS_C_FLAGS}>")
  if(CMAKE_SYSTEM_NAME STREQUAL Linux)
    target_link_options(${target} PRIVATE
      LINKER:--version-script=${FEWBITS_NATIVE}/exports.map LINKER:--gc-sections
      LINKER:--no-undefined)
  elseif(MSVC)
    fewbits_export_for_msvc(${target} ${FEWBITS_HEADERS} ${FEWBITS_OWN_HEADER})
  endif()
  install(TARGETS ${target} DESTINATION ${FEWBITS_LIBRARY_DIR})
endfunction()

# Writes build_info.h: what the loader needs to tell whether the library can run on a GPU.
function(fewbits_describe_gpu target family toolkit machine_code ptx)
  foreach(kind machine_code ptx)
    list(TRANSFORM ${kind} REPLACE ".+" "\\\\\"\\0\\\\\"" OUTPUT_VARIABLE quoted)
    list(JOIN quoted ", " ${kind}_json)
  endforeach()
  file(CONFIGURE OUTPUT build_info.h @ONLY CONTENT [[
#define FB_GPU_DESCRIPTION                                     \
  "{\"family\": \"@family@\", \"toolkit\": \"@toolkit@\", "    \
  "\"machine_code\": [@machine_code_json@], \"ptx\": [@ptx_json@]}"
]])
  target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
endfunction()

if(FEWBITS_CPU)
  if(CMAKE_C_COMPILER_ID STREQUAL MSVC)
    message(FATAL_ERROR "fewbits: the CPU library is GNU C, which MSVC cannot compile. Install a "
                        "wheel, or set CC to MinGW's GCC or Clang.")
  endif()
  add_subdirectory(native/cpu)
endif()

if(FEWBITS_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    add_subdirectory(native/gpu)
  elseif(FEWBITS_CUDA STREQUAL AUTO)
    message(WARNING "fewbits: no working nvcc was found, so only the CPU library is built. "
                    "For NVIDIA GPUs, put nvcc on PATH (or set CUDACXX) and install again.")
  else()
    message(FATAL_ERROR "fewbits: FEWBITS_CUDA=${FEWBITS_CUDA}, but no working nvcc was found.")
  endif()
endif()

if(FEWBITS_ROCM)
  add_subdirectory(native/gpu/amd)
endif()

if(FEWBITS_XPU)
  add_subdirectory(native/xpu)
endif()
