# Turns a list in the syntax of CMAKE_CUDA_ARCHITECTURES into the chips that the back end is built for.

# The compute capabilities of this machine's GPUs, such as 90. Empty if none is found.
function(latentkv_native_cuda_chips result)
  # CMake asks once for each build folder, and only from 3.24 on.
  set(found "${CMAKE_CUDA_ARCHITECTURES_NATIVE}")
  if(NOT found MATCHES "^[0-9]+-real")
    execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                    OUTPUT_VARIABLE found RESULT_VARIABLE failed ERROR_QUIET)
    if(NOT failed EQUAL 0)
      set(found "")
    endif()
    string(REPLACE "." "" found "${found}")
  endif()
  string(REGEX MATCHALL "[0-9]+" found "${found}")
  set(${result} ${found} PARENT_SCOPE)
endfunction()

# Sets LATENTKV_CUDA_CODE, nvcc's names for the machine code (sm_86) and the PTX (compute_80) to
# build, and LATENTKV_CUDA_WITH_SM90. Or sets LATENTKV_CUDA_PROBLEM to why nothing can be built.
#
# The shared kernels use nothing newer than sm_80, so one PTX serves all chips, later ones included.
function(latentkv_choose_cuda_chips)
  set(LATENTKV_CUDA_PROBLEM "" PARENT_SCOPE)
  set(entries "${LATENTKV_CUDA_ARCHITECTURES}")
  if(entries STREQUAL "")
    set(entries "${CMAKE_CUDA_ARCHITECTURES}")
  endif()
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
  string(REGEX MATCHALL "sm_[0-9]+" known "${known}")

  if(entries STREQUAL "native")
    latentkv_native_cuda_chips(chips)
    set(entries "")
    foreach(chip IN LISTS chips)
      if(chip LESS 80)
        continue()
      elseif(sm_${chip} IN_LIST known)
        list(APPEND entries ${chip}-real)
      else()
        list(APPEND entries ${chip}-virtual)  # The driver compiles for a chip newer than nvcc.
      endif()
    endforeach()
    if(NOT entries)
      set(LATENTKV_CUDA_PROBLEM "'native' found no GPU of sm_80 or later" PARENT_SCOPE)
      return()
    endif()
  elseif(NOT entries OR entries MATCHES "^all(-major)?$")
    set(entries "")
  endif()

  set(code "")
  set(chips "")
  foreach(entry IN LISTS entries)
    if(NOT entry MATCHES "^([0-9]+)[af]?(-real|-virtual)?$")
      set(LATENTKV_CUDA_PROBLEM "'${entry}' is not a CUDA architecture such as 90 or 86-real"
          PARENT_SCOPE)
      return()
    endif()
    set(chip ${CMAKE_MATCH_1})
    set(kind "${CMAKE_MATCH_2}")
    # An older chip's PTX is there to serve later chips, so ours takes its place.
    if(NOT kind STREQUAL "-real")
      list(APPEND code compute_80)
    endif()
    if(chip LESS 80)
      continue()
    endif()
    list(APPEND chips ${chip})
    if(kind STREQUAL "-virtual")
      continue()
    elseif(NOT sm_${chip} IN_LIST known)
      set(LATENTKV_CUDA_PROBLEM "nvcc ${CMAKE_CUDA_COMPILER_VERSION} cannot compile for sm_${chip}"
          PARENT_SCOPE)
      return()
    endif()
    list(APPEND code sm_${chip})
  endforeach()

  if(entries AND NOT chips AND NOT LATENTKV_CUDA_ARCHITECTURES STREQUAL "")
    list(JOIN entries " " names)
    set(LATENTKV_CUDA_PROBLEM
        "LATENTKV_CUDA_ARCHITECTURES is '${names}', with no chip of sm_80 or later" PARENT_SCOPE)
    return()
  endif()

  # Where nothing was asked for, CMake has filled in nvcc's default, which is older than sm_80.
  if(NOT chips)
    set(code compute_80)
    foreach(chip IN ITEMS 80 86 89 90 100 120)
      if(sm_${chip} IN_LIST known)
        list(APPEND chips ${chip})
        list(APPEND code sm_${chip})
      endif()
    endforeach()
  endif()

  list(REMOVE_DUPLICATES code)
  list(SORT code COMPARE NATURAL)
  set(LATENTKV_CUDA_CODE ${code} PARENT_SCOPE)
  if(90 IN_LIST chips)
    set(LATENTKV_CUDA_WITH_SM90 ON PARENT_SCOPE)
  else()
    set(LATENTKV_CUDA_WITH_SM90 OFF PARENT_SCOPE)
  endif()
endfunction()
