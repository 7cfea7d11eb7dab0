# The back end for AMD GPUs.

# A parent project's list may hold chips without these matrix instructions.
set(architectures ${LATENTKV_HIP_ARCHITECTURES})
list(FILTER architectures INCLUDE REGEX "^gfx(90a|942|950|11[0-9][0-9])(:.*)?$")
if(NOT architectures)
  set(architectures gfx90a gfx942 gfx1100 gfx1151)
endif()
message(STATUS "latentkv: HIP back end for ${architectures}")
list(JOIN architectures " " architecture_names)

add_library(
  latentkv_hip
  backend.hip
  instantiations/mma_latents.hip
  instantiations/mma_heads.hip
  instantiations/cache_operations.hip
  instantiations/layer_operations.hip
  instantiations/plain_attention.hip)
set_target_properties(latentkv_hip PROPERTIES HIP_ARCHITECTURES "${architectures}" HIP_STANDARD 20
                                              LINKER_LANGUAGE CXX)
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
latentkv_export(latentkv_hip hip)
