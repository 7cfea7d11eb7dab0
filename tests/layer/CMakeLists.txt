latentkv_add_test(
  layer
  SOURCES latent_attention_test.cpp layer_test.cpp serving_test.cpp transform_rows_test.cpp
          weights_test.cpp
  LIBRARIES latentkv_test_allocations latentkv::latentkv)
