# The C interface.
add_library(latentkv_c backend.cpp boundary.cpp calls.cpp config.cpp layers.cpp operations.cpp
                       page_table.cpp paged_cache.cpp plan.cpp row_transforms.cpp views.cpp)
target_include_directories(latentkv_c INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(latentkv_c PRIVATE latentkv::latentkv)
foreach(component IN ITEMS io cuda hip)
  if(TARGET latentkv::${component})
    string(TOUPPER ${component} name)
    target_link_libraries(latentkv_c PRIVATE latentkv::${component})
    target_compile_definitions(latentkv_c PRIVATE LATENTKV_HAS_${name})
  endif()
endforeach()
if(NOT BUILD_SHARED_LIBS)
  # A project without C++ links with the C compiler, which does not add the C++ runtime.
  latentkv_cxx_runtime(runtime)
  list(TRANSFORM runtime REPLACE "(.+)" "$<$<LINK_LANGUAGE:C>:\\1>")
  target_link_libraries(latentkv_c INTERFACE ${runtime})
endif()

math(EXPR version_number
     "${PROJECT_VERSION_MAJOR} * 1000000 + ${PROJECT_VERSION_MINOR} * 1000 + ${PROJECT_VERSION_PATCH}")
target_compile_definitions(latentkv_c PRIVATE LATENTKV_PROJECT_VERSION_NUMBER=${version_number})
# The boundary catches exceptions and the reference needs IEEE arithmetic, under any parent's flags.
target_compile_options(latentkv_c PRIVATE -fexceptions -fno-fast-math)
# The reference back end is compiled into this library.
latentkv_configure(latentkv_c KERNELS)
# The soname stays at 1: structs and functions are only ever added to.
latentkv_export(latentkv_c c SOVERSION 1 VERSION_SCRIPT ${CMAKE_CURRENT_SOURCE_DIR}/symbols.map)
