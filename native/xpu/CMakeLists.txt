enable_language(CXX)
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL IntelLLVM)
  message(FATAL_ERROR "fewbits: FEWBITS_XPU needs Intel's oneAPI compiler, not "
                      "${CMAKE_CXX_COMPILER}. Set CXX=icpx (icx on Windows) and build again.")
endif()

# The library is named for the runtime that it needs: xpu8.0 for libsycl.so.8.
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/version.cpp
  "#include <sycl/version.hpp>\nruntime __LIBSYCL_MAJOR_VERSION __LIBSYCL_MINOR_VERSION\n")
execute_process(COMMAND ${CMAKE_CXX_COMPILER} -fsycl -fsycl-device-only -E version.cpp
  WORKING_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR} OUTPUT_VARIABLE text COMMAND_ERROR_IS_FATAL ANY)
if(NOT text MATCHES "runtime ([0-9]+) ([0-9]+)")
  message(FATAL_ERROR "fewbits: ${CMAKE_CXX_COMPILER} does not state its SYCL runtime's version.")
endif()
set(runtime ${CMAKE_MATCH_1}.${CMAKE_MATCH_2})
message(STATUS "fewbits: SYCL runtime ${runtime}")

# The driver compiles each kernel when it is first used, so a GPU that lacks float64 loses only the
# kernels that need it. The formats need exact division, subnormals, and no fused operations.
set(flags -fsycl -fsycl-device-code-split=per_kernel -Wno-overriding-option)
set(exact -fp-model=precise -ffp-contract=off -foffload-fp32-prec-div -foffload-fp32-prec-sqrt)
if(MSVC)
  list(TRANSFORM exact PREPEND /clang:)
  set(own -DNOMINMAX /utf-8)
else()
  set(own -Wall -Wextra)
  if(FEWBITS_WERROR)
    list(APPEND own -Werror)
  endif()
endif()
list(APPEND flags ${exact})

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
set(FEWBITS_OWN_HEADER ${CMAKE_CURRENT_SOURCE_DIR}/device.hpp)
fewbits_add_library(fewbits_xpu xpu${runtime} ${sources})
# Parsing SYCL's header takes longer than compiling any file here, so they share one parse.
set_source_files_properties(${FEWBITS_COMMON_SOURCES} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
set_target_properties(fewbits_xpu PROPERTIES
  CXX_STANDARD 17 CXX_STANDARD_REQUIRED ON CXX_VISIBILITY_PRESET hidden
  UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_definitions(fewbits_xpu PRIVATE FB_SYCL_RUNTIME="${runtime}")
target_compile_options(fewbits_xpu PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${flags};${own}>")
target_link_options(fewbits_xpu PRIVATE ${flags})
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  target_link_options(fewbits_xpu PRIVATE -static-intel)
endif()
