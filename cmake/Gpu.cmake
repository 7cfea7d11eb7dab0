# Decides which GPU back ends are built and for which chips, and enables their languages.
include(CheckLanguage)

set(LATENTKV_CUDA AUTO CACHE STRING "Build latentkv::cuda: AUTO, ON or OFF")
set(LATENTKV_HIP AUTO CACHE STRING "Build latentkv::hip: AUTO, ON or OFF")
set_property(CACHE LATENTKV_CUDA LATENTKV_HIP PROPERTY STRINGS AUTO ON OFF)

# Sets LATENTKV_WITH_<language>. Enabling a language writes to the cache, so under AUTO a subproject
# only follows a parent project that has enabled it.
macro(latentkv_enable_gpu_language language)
  if(NOT LATENTKV_${language} STREQUAL "AUTO")
    set(LATENTKV_WITH_${language} ${LATENTKV_${language}})
  elseif(PROJECT_IS_TOP_LEVEL)
    check_language(${language})
    set(LATENTKV_WITH_${language} ${CMAKE_${language}_COMPILER})
  else()
    set(LATENTKV_WITH_${language} ${CMAKE_${language}_COMPILER_LOADED})
  endif()
  if(LATENTKV_WITH_${language})
    enable_language(${language})
    # Programs that link the back end are still linked by the C++ compiler.
    set(CMAKE_${language}_LINKER_PREFERENCE_PROPAGATES OFF)
  endif()
endmacro()

# Leaves a back end out under AUTO, and fails if it was asked for.
macro(latentkv_refuse_gpu language reason)
  if(NOT LATENTKV_${language} STREQUAL "AUTO")
    message(FATAL_ERROR "LATENTKV_${language} is on, but ${reason}.")
  endif()
  message(STATUS "latentkv: no ${language} back end, as ${reason}")
  set(LATENTKV_WITH_${language} OFF)
endmacro()

set(LATENTKV_CUDA_ARCHITECTURES ""
    CACHE STRING "Overrides CMAKE_CUDA_ARCHITECTURES for latentkv::cuda alone")

latentkv_enable_gpu_language(CUDA)
if(LATENTKV_WITH_CUDA)
  find_package(CUDAToolkit QUIET)
  if(NOT CMAKE_CUDA_COMPILER_ID STREQUAL "NVIDIA" OR CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
    latentkv_refuse_gpu(CUDA "C++20 needs nvcc 12 or later")
  elseif(NOT CUDAToolkit_FOUND)
    latentkv_refuse_gpu(CUDA "the CUDA Toolkit's runtime was not found")
  else()
    include(${CMAKE_CURRENT_LIST_DIR}/CudaChips.cmake)
    latentkv_choose_cuda_chips()
    if(LATENTKV_CUDA_PROBLEM)
      latentkv_refuse_gpu(CUDA "${LATENTKV_CUDA_PROBLEM}")
    endif()
  endif()
endif()

include(${CMAKE_CURRENT_LIST_DIR}/Hip.cmake)
