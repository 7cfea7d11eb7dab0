# The back end for AMD GPUs.
list(JOIN latentkv_hip_chips " " architecture_names)
message(STATUS "latentkv: HIP back end for ${architecture_names}")

add_library(
  latentkv_hip
  backend.hip
  instantiations/mma_latents.hip
  instantiations/mma_head_dims.hip
  instantiations/cache_operations.hip
  instantiations/layer_operations.hip
  instantiations/simt_attention.hip)
set_target_properties(latentkv_hip PROPERTIES HIP_ARCHITECTURES "${latentkv_hip_chips}"
                                              HIP_STANDARD 20 LINKER_LANGUAGE CXX)
target_compile_definitions(latentkv_hip PRIVATE LATENTKV_HIP_ARCHITECTURES="${architecture_names}")
target_include_directories(latentkv_hip PRIVATE . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(
  latentkv_hip
  PUBLIC latentkv::core
  PRIVATE $<BUILD_INTERFACE:hip::host> $<INSTALL_INTERFACE:latentkv::hip_runtime>)

# The stored formats need exact arithmetic, whatever the parent project's flags.
target_compile_options(
  latentkv_hip PRIVATE -fno-fast-math -fno-gpu-flush-denormals-to-zero -Wall -Wextra -Wshadow
                       -Wconversion -Wno-sign-conversion -Wno-missing-field-initializers)
if(LATENTKV_WARNINGS_AS_ERRORS)
  target_compile_options(latentkv_hip PRIVATE -Werror)
endif()
latentkv_optimise(latentkv_hip KERNELS)
set_target_properties(latentkv_hip PROPERTIES UNITY_BUILD OFF)  # Small files build in parallel.
latentkv_export(latentkv_hip hip)
