# The installed headers, the package that find_package(latentkv) reads, and CPack's archive.
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/latentkv)
install(DIRECTORY include/latentkv TYPE INCLUDE)
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DATADIR}/doc/latentkv)
install(EXPORT latentkvTargets NAMESPACE latentkv:: DESTINATION ${package_dir})

# The code that the examples share is installed as source, which a copied example compiles.
set(examples_common_dir ${CMAKE_INSTALL_DATADIR}/latentkv/common)
install(DIRECTORY examples/common/ src/program DESTINATION ${examples_common_dir})

configure_package_config_file(cmake/latentkvConfig.cmake.in latentkvConfig.cmake
                              INSTALL_DESTINATION ${package_dir} PATH_VARS examples_common_dir)
# A program written against one release builds with every later one. The sonames decide whether it
# also runs without a rebuild: see latentkv_export.
write_basic_package_version_file(latentkvConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/latentkvConfig.cmake
              ${PROJECT_BINARY_DIR}/latentkvConfigVersion.cmake DESTINATION ${package_dir})
include(cmake/PkgConfig.cmake)

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_SYSTEM_NAME ${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR})
  set(CPACK_SOURCE_GENERATOR TGZ)
  set(CPACK_SOURCE_IGNORE_FILES "/[.]git/" "${PROJECT_SOURCE_DIR}/build[^/]*/")
  include(CPack)
endif()
