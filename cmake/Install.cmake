# The installed headers and the package that find_package(latentkv) reads.
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/latentkv)
install(DIRECTORY include/latentkv TYPE INCLUDE)
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DATADIR}/doc/latentkv)
install(EXPORT latentkvTargets NAMESPACE latentkv:: DESTINATION ${package_dir})

configure_package_config_file(cmake/latentkvConfig.cmake.in latentkvConfig.cmake
                              INSTALL_DESTINATION ${package_dir})
# A program written against one release keeps working with every later one.
write_basic_package_version_file(latentkvConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/latentkvConfig.cmake
              ${PROJECT_BINARY_DIR}/latentkvConfigVersion.cmake DESTINATION ${package_dir})
