// Fixed cases for the shapes that have GPU kernels of their own, which random cases may miss.
#include <utility>
#include <vector>

#include "conformance/suite.hpp"

namespace latentkv::conformance {
namespace {

constexpr double kScale = 0.1;

/// Packed, aligned rows and queries of the compute type, which the MMA kernels require.
ProblemSpec for_mma(const AttentionShape& shape, CacheFormat format,
                    std::vector<SequenceSpec> sequences) {
  return {.shape = shape,
          .sequences = std::move(sequences),
          .format = format,
          .query_type = format == CacheFormat::f16 ? DType::f16 : DType::bf16};
}

/// The lengths are not multiples of any tile, and the first is long enough to be split.
ProblemSpec decode(const AttentionShape& shape, CacheFormat format) {
  return for_mma(shape, format, {{1, 333, 0}, {1, 70, 1}});
}

AttentionShape absorbed(int heads, int latent, int rope) {
  return *AttentionShape::absorbed(heads, latent, rope, kScale);
}

/// Repeats the last case with f32 queries, which a wgmma launcher leaves to its fallback.
void add_fallback_case(std::vector<ProblemSpec>& cases) {
  ProblemSpec spec = cases.back();
  spec.query_type = DType::f32;
  cases.push_back(std::move(spec));
}

void add_absorbed_cases(std::vector<ProblemSpec>& cases) {
  for (const int heads : {16, 128}) {
    for (const int rope : {64, 0}) {
      const AttentionShape shape = absorbed(heads, 512, rope);
      for (const CacheFormat format :
           {CacheFormat::bf16, CacheFormat::f16, CacheFormat::fp8, CacheFormat::fp8_block}) {
        cases.push_back(decode(shape, format));
        const bool is_16bit = format == CacheFormat::bf16 || format == CacheFormat::f16;
        if (is_16bit && rope > 0) add_fallback_case(cases);
      }
      cases.push_back(decode(shape, CacheFormat::fp8));
      cases.back().query_type = DType::f16;
    }
  }
  for (const CacheFormat format : {CacheFormat::bf16, CacheFormat::fp8_block}) {
    ProblemSpec sparse = decode(absorbed(128, 512, 64), format);
    sparse.mask = MaskKind::sparse;
    sparse.sparse_width = 150;
    sparse.sinks = true;
    cases.push_back(sparse);
  }
  for (const CacheFormat format : {CacheFormat::bf16, CacheFormat::f16}) {
    cases.push_back(decode(absorbed(32, 512, 64), format));
    add_fallback_case(cases);
    cases.push_back(decode(absorbed(40, 256, 32), format));
  }
}

/// DeepSeek-V4's and V4.1's call: a window in one cache, and compressed entries in another.
void add_two_cache_cases(std::vector<ProblemSpec>& cases) {
  const std::pair<CacheFormat, CacheFormat> formats[] = {{CacheFormat::bf16, CacheFormat::bf16},
                                                         {CacheFormat::fp8_v4, CacheFormat::fp8_v4},
                                                         {CacheFormat::mxfp8, CacheFormat::nvfp4}};
  for (const auto& [window, entries] : formats) {
    ProblemSpec spec = decode(absorbed(64, 512, 0), window);
    spec.mask = MaskKind::sparse;
    spec.sparse_width = 100;
    spec.sinks = true;
    spec.extra = {.format = entries, .width = 150, .page_size = 2};
    cases.push_back(spec);
  }
}

void add_head_cases(std::vector<ProblemSpec>& cases) {
  for (const CacheFormat format : {CacheFormat::bf16, CacheFormat::f16}) {
    for (const AttentionShape& shape : {*AttentionShape::expanded(2, 128, 64, 128, kScale),
                                        *AttentionShape::expanded(2, 192, 64, 256, kScale),
                                        *AttentionShape::grouped(4, 2, 128, 128, kScale),
                                        *AttentionShape::grouped(2, 1, 192, 128, kScale),
                                        *AttentionShape::grouped(2, 1, 256, 256, kScale)}) {
      cases.push_back(for_mma(shape, format, {{150, 290, 0}}));
      add_fallback_case(cases);
    }
    cases.push_back(decode(*AttentionShape::grouped(8, 2, 128, 128, kScale), format));
    cases.push_back(decode(*AttentionShape::grouped(8, 2, 256, 256, kScale), format));
  }
}

}  // namespace

std::vector<ProblemSpec> kernel_cases() {
  std::vector<ProblemSpec> cases;
  add_absorbed_cases(cases);
  add_head_cases(cases);
  add_two_cache_cases(cases);
  cases.push_back(decode(absorbed(4, 512, 64), CacheFormat::f32));
  for (std::size_t index = 0; index < cases.size(); ++index) {
    cases[index].seed = index;
  }
  return cases;
}

}  // namespace latentkv::conformance
