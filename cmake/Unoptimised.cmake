# Targets that take longer to optimise than they then save in the tests.

function(latentkv_unoptimised)
  foreach(target IN LISTS ARGN)
    target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
  endforeach()
endfunction()

latentkv_unoptimised(test_attention test_config test_core test_layer test_threads)

# With sanitizers, -O1 compiles three times as slowly as -O0. What does much arithmetic is worth
# that, and so are the readers when they are fuzzed.
if(LATENTKV_SANITIZE AND NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize=fuzzer")
  latentkv_unoptimised(latentkv_io latentkv_c latentkv_cli latentkv_cli_support latentkv_timing
                       minimal serving_loop tiny_deepseek)
endif()
