# The back end for NVIDIA GPUs.

if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION)  # Before CMake 3.25.2.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()

# The settings that all of the back end's targets share. The caller names the chips, with
# --generate-code or by setting CUDA_ARCHITECTURES afterwards.
function(latentkv_configure_cuda target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD OFF)  # Small files build in parallel.
  set_target_properties(
    ${target}
    PROPERTIES CUDA_ARCHITECTURES OFF
               CUDA_STANDARD 20
               CUDA_SEPARABLE_COMPILATION OFF
               CUDA_RUNTIME_LIBRARY None
               CUDA_VISIBILITY_PRESET hidden
               VISIBILITY_INLINES_HIDDEN ON
               POSITION_INDEPENDENT_CODE ON)
  if(NOT PROJECT_IS_TOP_LEVEL AND NOT LATENTKV_INSTALL)
    set_target_properties(${target} PROPERTIES EXCLUDE_FROM_ALL ON)
  endif()
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/cuda ${PROJECT_SOURCE_DIR}/src
                                               ${PROJECT_SOURCE_DIR}/include)
  # The kernels call the library's constexpr functions. The stored formats need exact division and
  # subnormals, whatever the parent project's flags.
  target_compile_options(
    ${target} PRIVATE --expt-relaxed-constexpr --threads=0 --ftz=false --prec-div=true
                      --prec-sqrt=true -Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers)
  if(LATENTKV_WARNINGS_AS_ERRORS)
    target_compile_options(${target} PRIVATE --Werror=all-warnings)
  endif()
endfunction()

add_library(
  latentkv_cuda
  backend.cu
  instantiations/mma_latent256.cu
  instantiations/mma_latent512_few_rows.cu
  instantiations/mma_latent512_many_rows.cu
  instantiations/mma_head_dim128.cu
  instantiations/mma_head_dim256.cu
  instantiations/cache_operations.cu
  instantiations/layer_operations.cu
  instantiations/simt_attention.cu)
latentkv_configure_cuda(latentkv_cuda)
set_target_properties(latentkv_cuda PROPERTIES LINKER_LANGUAGE CXX)

# All machine code comes from one PTX. CUDA_ARCHITECTURES cannot say so, and would take twice as long.
list(JOIN LATENTKV_CUDA_CODE , code)
message(STATUS "latentkv: CUDA back end for ${code}")
target_compile_options(latentkv_cuda PRIVATE "--generate-code=arch=compute_80,code=[${code}]")

# The runtime is linked by name, so that a consumer without the CUDA language gets it too.
string(TOLOWER "${CMAKE_CUDA_RUNTIME_LIBRARY}" runtime)
if(runtime STREQUAL "shared")
  set(LATENTKV_CUDA_RUNTIME CUDA::cudart)
else()
  set(LATENTKV_CUDA_RUNTIME CUDA::cudart_static)
endif()
set(LATENTKV_CUDA_RUNTIME ${LATENTKV_CUDA_RUNTIME} PARENT_SCOPE)
target_link_libraries(latentkv_cuda PUBLIC latentkv::core PRIVATE ${LATENTKV_CUDA_RUNTIME}
                                                                  ${CMAKE_DL_LIBS})
latentkv_export(latentkv_cuda cuda)

if(LATENTKV_CUDA_WITH_SM90)
  add_subdirectory(sm90)
endif()
