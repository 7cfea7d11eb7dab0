# The prebuilt CPU back end: one unit for each instruction set. None gets -m flags; each opens a
# target region after its includes, so that shared inline functions stay at the baseline.
include(CheckCXXSourceCompiles)
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" LATENTKV_BUILD_X86)
check_cxx_symbol_exists(__aarch64__ "" LATENTKV_BUILD_NEON)

# Slowest first.
set(instruction_sets portable)
if(LATENTKV_BUILD_X86)
  list(APPEND instruction_sets avx2)
  if(LATENTKV_AVX512)
    list(APPEND instruction_sets avx512 avx512vnni)
  endif()
elseif(LATENTKV_BUILD_NEON)
  list(APPEND instruction_sets neon)
endif()

if(LATENTKV_NATIVE_ISA_ONLY)
  # Under -march=native the compiler defines a macro for each feature of this machine. A set is
  # usable if it has its own macros and those of the sets before it.
  set(macros_avx2 __AVX2__ __FMA__ __F16C__)
  set(macros_avx512 __AVX512F__ __AVX512BW__)
  set(macros_avx512vnni __AVX512VNNI__)
  set(CMAKE_REQUIRED_FLAGS -march=native)
  set(usable ON)
  foreach(name IN LISTS instruction_sets)
    foreach(macro IN LISTS macros_${name})
      check_cxx_symbol_exists(${macro} "" LATENTKV_NATIVE${macro})
      if(NOT LATENTKV_NATIVE${macro})
        set(usable OFF)
      endif()
    endforeach()
    if(usable)
      set(best ${name})
    endif()
  endforeach()
  set(instruction_sets ${best})
endif()

add_library(latentkv dispatch.cpp)
foreach(name IN LISTS instruction_sets)
  string(TOUPPER ${name} macro)
  target_sources(latentkv PRIVATE ${name}.cpp)
  set_property(SOURCE dispatch.cpp APPEND PROPERTY COMPILE_DEFINITIONS LATENTKV_BUILD_${macro})
endforeach()

# AMX is an addition to the VNNI unit. It needs Linux's permission, and an assembler that knows it.
if("avx512vnni" IN_LIST instruction_sets AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  check_cxx_source_compiles([[int main() { asm("tilezero %tmm0"); }]] LATENTKV_ASSEMBLES_AMX)
  if(LATENTKV_NATIVE_ISA_ONLY)
    check_cxx_symbol_exists(__AMX_INT8__ "" LATENTKV_NATIVE__AMX_INT8__)
  endif()
  if(LATENTKV_ASSEMBLES_AMX AND (LATENTKV_NATIVE__AMX_INT8__ OR NOT LATENTKV_NATIVE_ISA_ONLY))
    target_compile_definitions(latentkv PRIVATE LATENTKV_BUILD_AMX)
  endif()
endif()

target_link_libraries(latentkv PUBLIC latentkv::core)
if(LATENTKV_OPENMP AND OpenMP_CXX_FOUND)
  # latentkvConfig.cmake makes latentkv::openmp from whichever of C and C++ the consumer has enabled.
  target_link_libraries(latentkv PRIVATE $<BUILD_INTERFACE:OpenMP::OpenMP_CXX>
                                         $<INSTALL_INTERFACE:latentkv::openmp>)
endif()

# Batch invariance needs every tile size to round alike, so the compiler may not fuse or reorder
# arithmetic, even under a parent project's flags.
target_compile_options(latentkv PRIVATE -fno-fast-math -ffp-contract=off)
if(NOT LATENTKV_SPECIALISED_WIDTHS)
  target_compile_definitions(latentkv PRIVATE LATENTKV_RUNTIME_WIDTHS_ONLY)
endif()
if(LATENTKV_SANITIZE)
  target_compile_definitions(latentkv PRIVATE LATENTKV_COMPACT_KERNELS)
endif()
# Each unit compiles the same headers for another instruction set.
set_target_properties(latentkv PROPERTIES UNITY_BUILD OFF)
latentkv_configure(latentkv KERNELS)
latentkv_export(latentkv latentkv)
