# Settings for the project's own targets. None of them reaches a parent project's targets.

# The one rule for optimisation levels. A target says where its time goes, and gets no more than
# pays for its compile time:
#
#   Role        Time is spent in                     Release  With sanitizers
#   KERNELS     Arithmetic that users wait for         -O2        -O1
#   CHECKS      Arithmetic that tests wait for         -O1        -O1
#   GLUE        Other targets: readers and programs    -O1        -O0
#   ASSERTIONS  The compiler: most tests               -O0        -O0
#   PROBES      Loops that measure the machine         -O2        -O2
#
# The kernels unroll their own loops, so -O3 would only lengthen the build. Other build types keep
# their own level, except where arrays must stay in registers: in every build, device code gets -O3
# and PROBES get -O2.
function(latentkv_optimise target role)
  set(roles KERNELS CHECKS GLUE ASSERTIONS PROBES)
  set(levels 2 1 1 0 2)
  set(applies $<CONFIG:Release>)
  if(LATENTKV_SANITIZE AND NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize=fuzzer")
    set(levels 1 1 0 0 2)
    set(applies $<NOT:$<CONFIG:Debug>>)
  endif()
  if(role STREQUAL "PROBES")
    set(applies 1)
  endif()
  list(FIND roles ${role} index)
  if(index EQUAL -1)
    message(FATAL_ERROR "The role of ${target} is '${role}', expected one of ${roles}")
  endif()
  list(GET levels ${index} level)
  target_compile_options(${target} PRIVATE $<$<AND:${applies},$<COMPILE_LANGUAGE:C,CXX>>:-O${level}>
                                           $<$<COMPILE_LANGUAGE:HIP>:-O3>)
endfunction()

# Optimisation, warnings and sanitizers for a compiled target's C and C++ sources.
function(latentkv_configure target role)
  latentkv_optimise(${target} ${role})
  set(flags "")
  if(CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
    # Leaving fields of an options struct to their defaults is the intended use.
    list(APPEND flags -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wno-sign-conversion
         -Wno-missing-field-initializers)
    if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
      # GCC 12 warns falsely inside std::string's operator+ (GCC bug 105329).
      target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wno-restrict>)
    endif()
    if(LATENTKV_WARNINGS_AS_ERRORS)
      list(APPEND flags -Werror)
    endif()
  endif()
  if(LATENTKV_SANITIZE)
    list(APPEND flags -fsanitize=${LATENTKV_SANITIZE} -fno-sanitize-recover=all
         -fno-omit-frame-pointer)
    target_link_options(${target} PUBLIC -fsanitize=${LATENTKV_SANITIZE})
  endif()
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:C,CXX>:${flags}>")
endfunction()

# The libraries that the C++ compiler links and a C compiler does not, such as stdc++ and m.
function(latentkv_cxx_runtime result)
  set(libraries ${CMAKE_CXX_IMPLICIT_LINK_LIBRARIES})
  list(REMOVE_DUPLICATES libraries)
  list(FILTER libraries EXCLUDE REGEX "^(c|gcc.*)$")
  set(${result} ${libraries} PARENT_SCOPE)
endfunction()

# latentkv_export(<target> <name> [SOVERSION <number> VERSION_SCRIPT <file>])
#
# Makes a library available as latentkv::<name>, in the build tree and in the installed package.
#
# A C++ library shares inline code and class layouts with the headers of its own release, so its
# soname and its symbols carry the whole version. A library with a stable binary interface passes
# its own SOVERSION and VERSION_SCRIPT.
function(latentkv_export target name)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "SOVERSION;VERSION_SCRIPT" "")
  add_library(latentkv::${name} ALIAS ${target})
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${name})
  if(LATENTKV_INSTALL)
    install(TARGETS ${target} EXPORT latentkvTargets INCLUDES
            DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  endif()
  get_target_property(type ${target} TYPE)
  if(type STREQUAL "INTERFACE_LIBRARY")
    return()
  endif()

  # Static and shared libraries are made of the same objects, so either can go into a plug-in.
  set_target_properties(
    ${target}
    PROPERTIES POSITION_INDEPENDENT_CODE ON
               CXX_VISIBILITY_PRESET hidden
               CUDA_VISIBILITY_PRESET hidden
               HIP_VISIBILITY_PRESET hidden
               VISIBILITY_INLINES_HIDDEN ON
               DEFINE_SYMBOL "")
  if(NOT PROJECT_IS_TOP_LEVEL AND NOT LATENTKV_INSTALL)
    # A parent project compiles only what it links.
    set_target_properties(${target} PROPERTIES EXCLUDE_FROM_ALL ON)
  endif()
  if(NOT type STREQUAL "SHARED_LIBRARY")
    return()
  endif()

  if(DEFINED arg_SOVERSION)
    set_target_properties(${target} PROPERTIES SOVERSION ${arg_SOVERSION}
                                               VERSION ${arg_SOVERSION}.${PROJECT_VERSION})
  else()
    set_target_properties(${target} PROPERTIES VERSION ${PROJECT_VERSION})
    set(arg_VERSION_SCRIPT ${PROJECT_BINARY_DIR}/cxx_symbols.map)
    configure_file(${PROJECT_SOURCE_DIR}/cmake/cxx_symbols.map.in ${arg_VERSION_SCRIPT} @ONLY)
  endif()
  if(CMAKE_EXECUTABLE_FORMAT STREQUAL "ELF")
    # Hidden visibility alone would leave the standard library's templates exported.
    target_link_options(${target} PRIVATE "LINKER:--version-script=${arg_VERSION_SCRIPT}")
    set_property(TARGET ${target} APPEND PROPERTY LINK_DEPENDS ${arg_VERSION_SCRIPT})
    # The libraries find each other wherever the prefix is moved.
    set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH "$ORIGIN")
  endif()
endfunction()
