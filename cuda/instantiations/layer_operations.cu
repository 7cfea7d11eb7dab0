#include "gpu/operations/batch_setup.hpp"
#include "gpu/operations/chunk_setup.hpp"
#include "gpu/operations/compressed_kv.hpp"
#include "gpu/operations/matmul.hpp"
#include "gpu/operations/merge.hpp"
#include "gpu/operations/top_k.hpp"
#include "gpu/operations/transform.hpp"
#include "instantiate.cuh"

namespace latentkv::detail::gpu {

LATENTKV_INSTANTIATE(MmaMatmulKernel);
LATENTKV_INSTANTIATE(SimtMatmulKernel);
LATENTKV_INSTANTIATE(MergeKernel);
LATENTKV_INSTANTIATE(TransformKernel);
LATENTKV_INSTANTIATE(TokenMetadataKernel);
LATENTKV_INSTANTIATE(PaddingKernel);
LATENTKV_INSTANTIATE(ChunkSetupKernel);
LATENTKV_INSTANTIATE(ChunkOverflowKernel);
LATENTKV_INSTANTIATE(TopKKernel);
LATENTKV_INSTANTIATE(TopKMergeKernel);
LATENTKV_INSTANTIATE(WindowIndicesKernel);
LATENTKV_INSTANTIATE(CompressKernel);

}  // namespace latentkv::detail::gpu
