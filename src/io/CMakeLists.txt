# The readers.
add_library(latentkv_io checkpoint.cpp config_document.cpp config_file.cpp file.cpp safetensors.cpp)
# nlohmann_json is headers only, so an installed copy of this library has no need of it.
target_link_libraries(
  latentkv_io
  PUBLIC latentkv::core
  PRIVATE simdjson::simdjson $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
latentkv_configure(latentkv_io)
latentkv_export(latentkv_io io)
# The config rules run once a model, and are mostly strings: small code compiles much faster.
set_source_files_properties(config_file.cpp PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-Os>)
