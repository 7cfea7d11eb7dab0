# The prebuilt CPU back end: one unit for each instruction set. None gets -m flags; each opens a
# target region after its includes, so that shared inline functions stay at the baseline.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" LATENTKV_BUILD_X86)
check_cxx_symbol_exists(__aarch64__ "" LATENTKV_BUILD_NEON)

add_library(latentkv dispatch.cpp portable.cpp)
if(LATENTKV_BUILD_X86)
  target_sources(latentkv PRIVATE avx2.cpp)
  target_compile_definitions(latentkv PRIVATE LATENTKV_BUILD_X86)
  if(LATENTKV_AVX512)
    target_sources(latentkv PRIVATE avx512.cpp avx512vnni.cpp)
    target_compile_definitions(latentkv PRIVATE LATENTKV_BUILD_AVX512)
  endif()
elseif(LATENTKV_BUILD_NEON)
  target_sources(latentkv PRIVATE neon.cpp)
  target_compile_definitions(latentkv PRIVATE LATENTKV_BUILD_NEON)
endif()

target_link_libraries(latentkv PUBLIC latentkv::core)
if(LATENTKV_OPENMP AND OpenMP_CXX_FOUND)
  # latentkvConfig.cmake makes latentkv::openmp from whichever of C and C++ the host has enabled.
  target_link_libraries(latentkv PRIVATE $<BUILD_INTERFACE:OpenMP::OpenMP_CXX>
                                         $<INSTALL_INTERFACE:latentkv::openmp>)
endif()

# Batch invariance needs every tile size to round alike, so the compiler may not fuse or reorder
# arithmetic, even under a host's flags.
target_compile_options(latentkv PRIVATE -fno-fast-math -ffp-contract=off)
if(LATENTKV_SANITIZE)
  target_compile_definitions(latentkv PRIVATE LATENTKV_COMPACT_KERNELS)
endif()
latentkv_configure(latentkv KERNELS)
latentkv_export(latentkv latentkv)
