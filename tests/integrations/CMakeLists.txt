# programs_test.py, which starts MPI jobs, is run by .ci/integrations and not by CTest.
if(TARGET ggml_mla_op)
  latentkv_add_test(ggml_op SOURCES mla_op_test.cpp LIBRARIES ggml_mla_op latentkv::latentkv)
  target_include_directories(test_ggml_op PRIVATE ${PROJECT_SOURCE_DIR}/examples)
endif()
