# Settings for the project's own targets. None of them reaches a host's targets.

# Warnings and sanitizers for a compiled target.
function(latentkv_configure target)
  if(CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
    # Leaving fields of an options struct to their defaults is the intended use.
    target_compile_options(${target} PRIVATE -Wall -Wextra -Wpedantic -Wshadow -Wconversion
                                             -Wno-sign-conversion -Wno-missing-field-initializers)
    if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
      # GCC 12 warns falsely inside std::string's operator+ (GCC bug 105329).
      target_compile_options(${target} PRIVATE -Wno-restrict)
    endif()
    if(LATENTKV_WARNINGS_AS_ERRORS)
      target_compile_options(${target} PRIVATE -Werror)
    endif()
  endif()
  if(LATENTKV_SANITIZE)
    target_compile_options(${target} PRIVATE -fsanitize=${LATENTKV_SANITIZE}
                                             -fno-sanitize-recover=all -fno-omit-frame-pointer)
    target_link_options(${target} PUBLIC -fsanitize=${LATENTKV_SANITIZE})
  endif()
endfunction()

# Makes a library available as latentkv::<name>, in the build tree and in the installed package.
function(latentkv_export target name)
  add_library(latentkv::${name} ALIAS ${target})
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${name})
  get_target_property(type ${target} TYPE)
  if(NOT type STREQUAL "INTERFACE_LIBRARY")
    set_target_properties(
      ${target}
      PROPERTIES POSITION_INDEPENDENT_CODE ON
                 VERSION ${PROJECT_VERSION}
                 SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
  endif()
  if(LATENTKV_INSTALL)
    install(TARGETS ${target} EXPORT latentkvTargets)
  endif()
endfunction()
