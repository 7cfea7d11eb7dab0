# Hopper's kernels. wgmma exists on sm_90a alone, so they get no other chip and no PTX.
add_library(latentkv_cuda_sm90 OBJECT instantiations/absorbed_16_bit.cu instantiations/absorbed_fp8.cu
                                      instantiations/fallback.cu instantiations/prefill.cu)
latentkv_configure_cuda(latentkv_cuda_sm90)
target_compile_options(latentkv_cuda_sm90 PRIVATE --generate-code=arch=compute_90a,code=sm_90a)

target_sources(latentkv_cuda PRIVATE $<TARGET_OBJECTS:latentkv_cuda_sm90>)
target_compile_definitions(latentkv_cuda PRIVATE LATENTKV_HAS_SM90)
