add_executable(c_decode main.c)
set_target_properties(c_decode PROPERTIES C_STANDARD 99 C_STANDARD_REQUIRED ON C_EXTENSIONS OFF)
target_link_libraries(c_decode PRIVATE latentkv::c m)
latentkv_configure(c_decode GLUE)
