# The readers.
add_library(latentkv_io checkpoint.cpp config_document.cpp config_file.cpp file.cpp safetensors.cpp)
target_sources(latentkv_io PRIVATE gguf_blocks.cpp gguf_tensors.cpp quantisation_config.cpp
                                   sequence_file.cpp)
# nlohmann_json is headers only, so an installed copy of this library has no need of it.
target_link_libraries(
  latentkv_io
  PUBLIC latentkv::core
  PRIVATE simdjson::simdjson $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
latentkv_configure(latentkv_io GLUE)
latentkv_export(latentkv_io io)

# The tests also call functions of this folder that a shared library hides.
if(BUILD_SHARED_LIBS)
  add_library(latentkv_io_internals STATIC EXCLUDE_FROM_ALL $<TARGET_OBJECTS:latentkv_io>)
  target_link_libraries(latentkv_io_internals PUBLIC latentkv::core PRIVATE simdjson::simdjson)
  add_dependencies(latentkv_io_internals latentkv_io)
else()
  add_library(latentkv_io_internals ALIAS latentkv_io)
endif()
