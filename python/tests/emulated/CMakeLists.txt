# The native module on the GPU emulator of the library's tests. .ci/python builds and runs it.
find_package(Boost REQUIRED COMPONENTS context)
set(gpu_tests ${PROJECT_SOURCE_DIR}/tests/gpu)
set(sources generic grid instructions memory runtime)
list(TRANSFORM sources REPLACE "(.+)" "${gpu_tests}/emulator/\\1.cpp")

latentkv_python_module(latentkv_python_emulated gpus.cpp ${sources}
                       $<TARGET_OBJECTS:latentkv_python_bindings>)
set_target_properties(latentkv_python_emulated PROPERTIES LIBRARY_OUTPUT_DIRECTORY
                                                          ${PROJECT_BINARY_DIR}/emulated)
target_include_directories(latentkv_python_emulated PRIVATE ${gpu_tests} ${PROJECT_SOURCE_DIR})
target_link_libraries(latentkv_python_emulated PRIVATE Boost::context)
# The problems are small, so compiling takes longer than running. The linker drops the emulator's
# references to the other architectures, which are not compiled.
target_compile_options(latentkv_python_emulated PRIVATE -O0 -ffunction-sections)
target_link_options(latentkv_python_emulated PRIVATE "LINKER:--gc-sections")
