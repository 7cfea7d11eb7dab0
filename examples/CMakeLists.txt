# Each example is a project of its own, which also builds against the installed package.
add_subdirectory(common)
add_subdirectory(attention_layer)
add_subdirectory(tiny_deepseek)
add_subdirectory(minimal)
add_subdirectory(c_decode)
add_subdirectory(serving_loop)
add_subdirectory(ggml_op)
add_subdirectory(distributed)

# Warnings and optimisation levels are set here, so that a copied example does not depend on them.
foreach(target IN ITEMS latentkv_example_common attention_layer tiny_deepseek minimal c_decode
                        serving_loop)
  latentkv_configure(${target} GLUE)
endforeach()
if(TARGET ggml_op)
  latentkv_configure(ggml_mla_op KERNELS)
  latentkv_configure(ggml_op GLUE)
endif()
if(TARGET distributed)
  latentkv_configure(distributed GLUE)
endif()
