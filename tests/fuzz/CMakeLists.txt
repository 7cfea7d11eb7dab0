# libFuzzer targets. They need Clang, so only .ci/fuzz builds them.
add_library(latentkv_fuzz_readers OBJECT EXCLUDE_FROM_ALL readers.cpp)
target_include_directories(latentkv_fuzz_readers PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(latentkv_fuzz_readers PUBLIC latentkv_io_internals)
latentkv_configure(latentkv_fuzz_readers GLUE)

if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=fuzzer-no-link")
  foreach(reader json gguf gguf_tensors safetensors)
    add_executable(fuzz_${reader} EXCLUDE_FROM_ALL)
    target_link_libraries(fuzz_${reader} PRIVATE latentkv_fuzz_readers)
    target_link_options(fuzz_${reader} PRIVATE -fsanitize=fuzzer
                        LINKER:--defsym=LLVMFuzzerTestOneInput=fuzz_${reader})
    latentkv_configure(fuzz_${reader} GLUE)
  endforeach()
endif()
