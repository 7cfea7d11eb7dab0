# The Python package's native module, and the command that its wheel carries. pip builds this folder
# through pyproject.toml, and installs the component `python` alone.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS Development.SABIModule)
find_package(nanobind CONFIG REQUIRED)

# latentkv_python_module(<target> <source>...): the module, with that choice of GPU back ends.
function(latentkv_python_module target)
  nanobind_add_module(${target} STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN latentkv ${ARGN})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME _native)
  target_link_libraries(${target} PRIVATE latentkv_program latentkv::io)
  if(CMAKE_EXECUTABLE_FORMAT STREQUAL "ELF")
    # Another module in the process may hold another release of the library or of CUDA's runtime.
    target_link_options(${target} PRIVATE "LINKER:--exclude-libs,ALL")
  endif()
  latentkv_configure(${target} GLUE)
endfunction()

add_library(latentkv_python_bindings OBJECT)
foreach(name IN ITEMS array attention attention_args cache_view call config devices layer module
                      operations paged_cache settings weights)
  target_sources(latentkv_python_bindings PRIVATE native/${name}.cpp)
endforeach()
latentkv_python_module(latentkv_python native/gpus.cpp $<TARGET_OBJECTS:latentkv_python_bindings>)

# The bindings are compiled once for both modules, with the settings that nanobind gives a module,
# and as one unit, since their headers take most of the time.
foreach(property IN ITEMS COMPILE_DEFINITIONS COMPILE_OPTIONS LINK_LIBRARIES CXX_VISIBILITY_PRESET)
  get_property(value TARGET latentkv_python PROPERTY ${property})
  set_property(TARGET latentkv_python_bindings PROPERTY ${property} ${value})
endforeach()
set_target_properties(latentkv_python_bindings PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_definitions(latentkv_python_bindings PRIVATE LATENTKV_VERSION="${PROJECT_VERSION}")

foreach(vendor IN ITEMS cuda hip)
  if(TARGET latentkv::${vendor})
    string(TOUPPER LATENTKV_HAS_${vendor} definition)
    target_compile_definitions(latentkv_python PRIVATE ${definition})
    target_link_libraries(latentkv_python PRIVATE latentkv::${vendor})
  endif()
endforeach()

# An installed file keeps the paths of the shared libraries that it was linked with, such as ROCm's.
set_target_properties(latentkv_python latentkv_cli PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS latentkv_python LIBRARY DESTINATION latentkv COMPONENT python)
install(TARGETS latentkv_cli RUNTIME DESTINATION latentkv/bin COMPONENT python)

option(LATENTKV_PYTHON_EMULATOR "Also build the module on an emulated GPU, for its tests" OFF)
if(LATENTKV_PYTHON_EMULATOR)
  add_subdirectory(tests/emulated)
endif()
