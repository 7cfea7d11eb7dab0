add_executable(minimal main.cpp)
target_link_libraries(minimal PRIVATE latentkv::latentkv)
latentkv_configure(minimal GLUE)
