// The C constants and the C++ enumerators that they stand for. The C values are frozen, so they are
// looked up here and never cast.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "latentkv/attention/operations.hpp"
#include "latentkv/attention/problem.hpp"
#include "latentkv/config/attention_dims.hpp"
#include "latentkv/config/rope.hpp"
#include "latentkv/latentkv.h"

namespace latentkv::c_api {

/// The C constant `first + i` stands for `values[i]`.
template <class Enum, std::size_t Count>
struct EnumTable {
  std::int32_t first;
  std::array<Enum, Count> values;

  constexpr std::int32_t last() const { return first + static_cast<std::int32_t>(Count) - 1; }

  Result<Enum> from_c(std::string_view name, std::int32_t constant) const {
    LATENTKV_TRY(detail::check_range(name, constant, first, last()));
    return values[constant - first];
  }

  constexpr std::int32_t to_c(Enum value) const {
    const auto index = std::find(values.begin(), values.end(), value) - values.begin();
    return first + static_cast<std::int32_t>(index);
  }
};

inline constexpr EnumTable<DType, 5> kDTypeTable{
    LATENTKV_DTYPE_F32,
    {DType::f32, DType::f16, DType::bf16, DType::fp8_e4m3, DType::fp8_e4m3fnuz}};

/// The C constants follow the order of `kCacheFormats`, so a new format needs no entry here.
/// tests/c_api/constants_test.cpp fails until latentkv.h has its constant.
inline constexpr EnumTable<CacheFormat, kCacheFormats.size()> kFormatTable{LATENTKV_CACHE_F32,
                                                                           kCacheFormats};
static_assert(kFormatTable.to_c(CacheFormat::f32) == LATENTKV_CACHE_F32 &&
                  kFormatTable.to_c(CacheFormat::f16) == LATENTKV_CACHE_F16 &&
                  kFormatTable.to_c(CacheFormat::bf16) == LATENTKV_CACHE_BF16 &&
                  kFormatTable.to_c(CacheFormat::fp8) == LATENTKV_CACHE_FP8 &&
                  kFormatTable.to_c(CacheFormat::fp8_fnuz) == LATENTKV_CACHE_FP8_FNUZ &&
                  kFormatTable.to_c(CacheFormat::fp8_block) == LATENTKV_CACHE_FP8_BLOCK &&
                  kFormatTable.to_c(CacheFormat::q8_0) == LATENTKV_CACHE_Q8_0 &&
                  kFormatTable.to_c(CacheFormat::q16) == LATENTKV_CACHE_Q16,
              "released C constants are frozen: a new format goes at the end of kCacheFormats");

inline constexpr EnumTable<MaskKind, 5> kMaskTable{
    LATENTKV_MASK_CAUSAL,
    {MaskKind::causal, MaskKind::none, MaskKind::ranges, MaskKind::tree, MaskKind::sparse}};

inline constexpr EnumTable<Precision, 2> kPrecisionTable{LATENTKV_PRECISION_EXACT,
                                                         {Precision::exact, Precision::fast}};

inline constexpr EnumTable<PageTableView::Kind, 4> kPagingTable{
    LATENTKV_PAGING_PADDED,
    {PageTableView::Kind::padded, PageTableView::Kind::compressed, PageTableView::Kind::contiguous,
     PageTableView::Kind::indirect}};

inline constexpr EnumTable<RopeLayout, 3> kRopeLayoutTable{
    LATENTKV_ROPE_INTERLEAVED, {RopeLayout::interleaved, RopeLayout::half_split, RopeLayout::none}};

inline constexpr EnumTable<RopeScaling, 5> kRopeScalingTable{
    LATENTKV_SCALING_NONE,
    {RopeScaling::none, RopeScaling::linear, RopeScaling::yarn, RopeScaling::longrope,
     RopeScaling::llama3}};

inline constexpr EnumTable<NormKind, 2> kNormTable{LATENTKV_NORM_RMS,
                                                   {NormKind::rms, NormKind::layer}};

inline constexpr EnumTable<AttentionKind, 3> kAttentionKindTable{
    LATENTKV_ATTENTION_MLA,
    {AttentionKind::mla, AttentionKind::shared_row, AttentionKind::grouped}};

}  // namespace latentkv::c_api
