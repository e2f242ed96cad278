# A source file gets the flags of the folder that holds it. A folder whose flags the compiler lacks
# is left out, and FB_HAVE_<NAME> tells the rest which were built.
include(CheckCSourceCompiles)
find_package(Threads REQUIRED)

set(FEWBITS_CPU_SKIP "" CACHE STRING "Instruction sets to leave out, such as avx512;amx")

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
set(built "")

# `parent` is the set that this one extends. `probe` is a statement that needs the flags.
macro(instruction_set name parent header probe)
  string(TOUPPER ${name} upper)
  set(flags_${name} ${flags_${parent}} ${ARGN})
  set(wanted OFF)
  if(NOT ${name} IN_LIST FEWBITS_CPU_SKIP AND ("${parent}" STREQUAL scalar OR ${parent} IN_LIST sets))
    list(JOIN flags_${name} " " CMAKE_REQUIRED_FLAGS)
    check_c_source_compiles("#include <${header}>
      int main(int count, char** p) { ${probe}; return count; }" FEWBITS_COMPILES_${upper})
    unset(CMAKE_REQUIRED_FLAGS)
    set(wanted ${FEWBITS_COMPILES_${upper}})
  endif()
  set(folder "/${name}/[^/]*$")
  if(wanted)
    list(APPEND sets ${name})
    list(APPEND built FB_HAVE_${upper})
    set(members ${sources})
    list(FILTER members INCLUDE REGEX ${folder})
    set_source_files_properties(${members} PROPERTIES COMPILE_OPTIONS "${flags_${name}}")
  else()
    list(FILTER sources EXCLUDE REGEX ${folder})
  endif()
endmacro()

set(v256 "(*(__m256i*)p)")
set(v512 "(*(__m512i*)p)")
set(v128 "(*(int8x16_t*)p)")
set(sums "(*(int32x4_t*)p)")
instruction_set(avx2 scalar immintrin.h "${v256} = _mm256_madd_epi16(${v256}, ${v256})"
  -mavx2 -mfma -mf16c)
instruction_set(avxvnni avx2 immintrin.h
  "${v256} = _mm256_dpbusd_avx_epi32(${v256}, ${v256}, ${v256})" -mavxvnni)
instruction_set(avx512 avx2 immintrin.h "${v512} = _mm512_madd_epi16(${v512}, ${v512})"
  -mavx512f -mavx512bw -mavx512dq -mavx512vl)
instruction_set(vnni avx512 immintrin.h "${v512} = _mm512_dpwssd_epi32(${v512}, ${v512}, ${v512})"
  -mavx512vnni)
instruction_set(vbmi vnni immintrin.h "${v512} = _mm512_multishift_epi64_epi8(${v512}, ${v512})"
  -mavx512vbmi)
instruction_set(avx512bf16 avx512 immintrin.h
  "*(__m512*)p = _mm512_dpbf16_ps(*(__m512*)p, (__m512bh)${v512}, (__m512bh)${v512})" -mavx512bf16)
instruction_set(amx vnni immintrin.h "_tile_dpbf16ps(0, 1, 2)"
  -mavx512bf16 -mamx-tile -mamx-bf16 -mamx-int8)
instruction_set(neon scalar arm_neon.h "count = vaddvq_s32(${sums})")
instruction_set(dotprod neon arm_neon.h "${sums} = vdotq_s32(${sums}, ${v128}, ${v128})"
  -march=armv8.2-a+dotprod)
instruction_set(i8mm dotprod arm_neon.h "${sums} = vmmlaq_s32(${sums}, ${v128}, ${v128})"
  -march=armv8.2-a+dotprod+i8mm)
instruction_set(bfdot neon arm_neon.h
  "*(float32x4_t*)p = vbfdotq_f32(*(float32x4_t*)p, *(bfloat16x8_t*)p, *(bfloat16x8_t*)p)"
  -march=armv8.2-a+bf16)
message(STATUS "fewbits: CPU instruction sets: scalar;${sets}")

fewbits_add_library(fewbits_cpu cpu ${sources})
target_compile_definitions(fewbits_cpu PRIVATE _GNU_SOURCE FB_CPU_LIBRARY ${built})
target_compile_options(fewbits_cpu PRIVATE -fno-math-errno -fno-trapping-math -fno-strict-aliasing)
if(neon IN_LIST sets AND CMAKE_C_COMPILER_ID STREQUAL GNU)
  # Scheduling before registers are assigned hoists so many loads that the sums spill.
  target_compile_options(fewbits_cpu PRIVATE -fno-schedule-insns)
endif()
target_link_libraries(fewbits_cpu PRIVATE Threads::Threads ${CMAKE_DL_LIBS} m)
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  # Workers and thread-exit destructors outlive a dlclose.
  target_link_options(fewbits_cpu PRIVATE LINKER:-z,nodelete)
endif()
