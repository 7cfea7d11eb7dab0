# The back end for NVIDIA GPUs.

# A parent project's list may hold chips without these matrix instructions.
set(architectures ${LATENTKV_CUDA_ARCHITECTURES})
list(FILTER architectures EXCLUDE REGEX "^([1-7][0-9](-.*)?|all.*)$")
set(code_flags "")
if(architectures)
  message(STATUS "latentkv: CUDA back end for ${architectures}")
else()
  set(chips sm_80,sm_86,sm_89,sm_90)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
    string(APPEND chips ,sm_100,sm_120)
  endif()
  message(STATUS "latentkv: CUDA back end for ${chips}")
  # The source uses nothing newer than sm_80, so one PTX serves all chips, later ones included.
  # CUDA_ARCHITECTURES cannot say so, and would take twice as long.
  set(code_flags "--generate-code=arch=compute_80,code=[compute_80,${chips}]")
  set(architectures OFF)
endif()

if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION)  # Before CMake 3.25.2.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()

add_library(
  latentkv_cuda
  backend.cu
  instantiations/mma_latent256.cu
  instantiations/mma_latent512_few_rows.cu
  instantiations/mma_latent512_many_rows.cu
  instantiations/mma_heads128.cu
  instantiations/mma_heads256.cu
  instantiations/cache_operations.cu
  instantiations/layer_operations.cu
  instantiations/plain_attention.cu)
set_target_properties(
  latentkv_cuda
  PROPERTIES CUDA_ARCHITECTURES "${architectures}"
             CUDA_STANDARD 20
             CUDA_SEPARABLE_COMPILATION OFF
             CUDA_RUNTIME_LIBRARY None
             LINKER_LANGUAGE CXX)
# The runtime is linked by name, so that a consumer without the CUDA language gets it too.
string(TOLOWER "${CMAKE_CUDA_RUNTIME_LIBRARY}" runtime)
if(runtime STREQUAL "shared")
  set(LATENTKV_CUDA_RUNTIME CUDA::cudart)
else()
  set(LATENTKV_CUDA_RUNTIME CUDA::cudart_static)
endif()
set(LATENTKV_CUDA_RUNTIME ${LATENTKV_CUDA_RUNTIME} PARENT_SCOPE)
target_include_directories(latentkv_cuda PRIVATE . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(latentkv_cuda PUBLIC latentkv::core PRIVATE ${LATENTKV_CUDA_RUNTIME})

# The kernels call the library's constexpr functions. The stored formats need exact division and
# subnormals, whatever the parent project's flags.
target_compile_options(latentkv_cuda PRIVATE ${code_flags} --expt-relaxed-constexpr --threads=0 --ftz=false
                                             --prec-div=true --prec-sqrt=true
                                             -Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers)
if(LATENTKV_WARNINGS_AS_ERRORS)
  target_compile_options(latentkv_cuda PRIVATE --Werror=all-warnings)
endif()
latentkv_export(latentkv_cuda cuda)
