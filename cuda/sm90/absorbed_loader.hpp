// The producer of the absorbed kernel's pipeline, which the PV warpgroups run between their wgmmas.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absorbed_storage.hpp"
#include "gpu/attention/cache_codecs.hpp"
#include "pipeline.hpp"

namespace latentkv::detail::gpu::sm90 {

/// Loads each split's queries and then its key tiles, one stage at a time. A split without keys
/// still has one key tile. Page table entries are read one tile before their use.
///
/// FP8 codes are dequantised in place. A thread copies 16 codes into one of the two vectors that
/// their values will fill, so it needs no barrier with other threads.
template <class Gpu, CacheFormat Format, DType Type>
class AbsorbedLoader {
 public:
  /// Starts loading the next tile into `stage`, which no thread may still be using. `finish` must
  /// have been called for the tile before.
  LATENTKV_DEVICE void start(const KernelArgs& args, int stage) {
    const QueuedSplit& split = storage().queued(split_);
    const QueuedSplit::Header header = Gpu::load(&split.header);
    if (header.tile < 0) return;
    if (first_key_ == kQueries) {
      copy_queries(args, header.tile, stage);
      first_key_ = header.first_key;
    } else {
      copy_keys(args.params, next_cache(args.params), stage);
      first_key_ += Storage::kRows;
      if (first_key_ >= header.end_key) {
        first_key_ = kQueries;
        ++split_;
        return;
      }
    }
    const KvCacheParams& cache = next_cache(args.params);
    const KeyLookup lookup = Gpu::load(&split.lookup);
    LATENTKV_GPU_UNROLL
    for (int pass = 0; pass < Copy::kPasses; ++pass) {
      entries_[pass] = lookup.entry<Gpu>(args.params, cache, first_key_ + copy().row(pass));
    }
  }

  /// Completes the tile that was last started, in `stage`. Only FP8 key tiles need this.
  LATENTKV_DEVICE void finish(const AttentionParams& params, int stage) {
    if constexpr (kIsFp8) {
      if (pending_ == 0) return;
      if (first_key_ != kQueries) prefetch_next_tile(params, next_cache(params));
      Gpu::template cp_async_wait<0>();
      LATENTKV_GPU_NO_UNROLL
      for (int pass = 0; pass < Copy::kPasses; ++pass) {
        dequantise_row(storage().stages[stage], pass);
      }
      pending_ = 0;
      Gpu::mbarrier_arrive(&storage().full_barriers[stage]);
    }
  }

 private:
  using Storage = AbsorbedStorage;
  using Stage = Storage::Stage;
  using Copy = TileCopy<Gpu, Storage::kRows, Storage::kPvThreads>;

  static constexpr bool kIsV4 = Format == CacheFormat::fp8_v4;
  static constexpr bool kIsFp8 = codec_of(Format) == Codec::fp8 || kIsV4;
  static constexpr bool kHasBlockScales = Format == CacheFormat::fp8_block;
  static constexpr bool kHasFp8Rope = Format == CacheFormat::fp8;
  static constexpr int kFp8Blocks = Storage::kLatent / kFp8BlockValues;
  /// The codes of one panel's row fill this many vectors.
  static constexpr unsigned kPanelCodeVecs = kPanelColumns / kVecBytes;
  static constexpr int kQueries = -1;
  static constexpr unsigned kHasCodes = 1U << Copy::kPasses;
  static_assert(kV4BlockValues == kPanelColumns, "fp8_v4 has a scale for each panel");

  static LATENTKV_DEVICE Storage& storage() { return Storage::get<Gpu>(); }
  static LATENTKV_DEVICE Copy copy() { return Copy(Storage::kQkThreads); }
  /// A shape without a rope part gets a rope panel of zeros.
  static constexpr bool has_rope(const AttentionParams& params) {
    return params.part(rope_part).width > 0;
  }

  static LATENTKV_DEVICE void copy_queries(const KernelArgs& args, int tile_index, int stage) {
    const AttentionParams& params = args.params;
    const QTile tile = load_struct<Gpu>(args.schedule.tiles + tile_index);
    Stage& target = storage().stages[stage];
    LATENTKV_GPU_NO_UNROLL
    for (int pass = 0; pass < Copy::kPasses; ++pass) {
      const Copy own = copy();
      const bool exists = own.row(pass) < tile.rows;
      const QueryRow query = args.query_of(tile, own.row(pass), /*kv_head=*/0);
      own.template copy<Storage::kLatentPanels>(target.latent, pass,
                                                query_address(params.query, query), exists);
      own.template copy<1>(&target.rope, pass, query_address(params.query_rope, query),
                           exists && has_rope(params));
    }
    arrive_after_copies<Gpu>(&storage().full_barriers[stage]);
  }

  LATENTKV_DEVICE const KvCacheParams& next_cache(const AttentionParams& params) const {
    return params.cache_at<Gpu>(first_key_);
  }

  LATENTKV_DEVICE KeyLocation locate(const AttentionParams& params, const KvCacheParams& cache,
                                     const Copy& own, int pass) const {
    return KeyLocation::of(params, cache, entries_[pass], first_key_ + own.row(pass));
  }

  LATENTKV_DEVICE void copy_keys(const AttentionParams& params, const KvCacheParams& cache,
                                 int stage) {
    const Copy own = copy();
    Stage& target = storage().stages[stage];
    std::uint32_t key_bits = 0;
    LATENTKV_GPU_UNROLL
    for (int pass = 0; pass < Copy::kPasses; ++pass) {
      const KeyLocation key = locate(params, cache, own, pass);
      if (key.exists()) key_bits |= own.key_bit(pass);
      copy_latent(own, target, pass, key.address(cache, key_part, 0), key.exists());
      copy_rope(own, target, pass, key.address(cache, rope_part, 0),
                key.exists() && has_rope(params));
      if constexpr (kIsV4) copy_v4_scales(own, target, pass, cache, key);
    }
    own.store_key_bits(&storage().valid_keys[stage], Gpu::reduce_or(key_bits));
    if constexpr (kIsFp8) {
      Gpu::cp_async_commit();
      pending_ |= kHasCodes;
    } else {
      arrive_after_copies<Gpu>(&storage().full_barriers[stage]);
    }
  }

  /// The two vectors that the values of this thread's 16 codes fill.
  struct DequantTargets {
    Vec16B* codes;  ///< Holds the codes until they are dequantised.
    Vec16B* spare;
    bool codes_come_second;
  };

  /// `panels` are those of 128 codes. The upper four lanes of a row fill the second panel, and take
  /// their vectors in the opposite order to avoid bank conflicts with the lower four.
  static LATENTKV_DEVICE DequantTargets code_targets(const Copy& own, Panel<Storage::kRows>* panels,
                                                     int pass) {
    const unsigned upper = own.vec() / kPanelCodeVecs;
    const unsigned vec = 2 * (own.vec() % kPanelCodeVecs) + upper;
    return {panels[upper].at(own.row(pass), vec), panels[upper].at(own.row(pass), vec ^ 1U),
            upper != 0};
  }

  /// The last panel of fp8_v4 is stored in bf16.
  static LATENTKV_DEVICE bool has_codes(const Copy& own, std::ptrdiff_t block) {
    return !kIsV4 || block < kFp8Blocks - 1 || own.vec() < kPanelCodeVecs;
  }

  /// Each thread gets its own copy of the vector that holds the scales of two neighbouring tokens.
  LATENTKV_DEVICE void copy_v4_scales(const Copy& own, Stage& target, int pass,
                                      const KvCacheParams& cache, KeyLocation key) {
    const std::byte* const pair = cache.parts[key_part].scales.at(max(key.page, 0), key.token & ~1);
    Gpu::copy_async(code_targets(own, target.latent, pass).spare,
                    reinterpret_cast<const Vec16B*>(pair), key.exists());
    pending_ |= (key.token & 1U) << pass;
  }

  static LATENTKV_DEVICE void copy_latent(const Copy& own, Stage& target, int pass,
                                          const std::byte* row, bool exists) {
    if constexpr (kIsFp8) {
      const auto* const vecs = reinterpret_cast<const Vec16B*>(row);
      LATENTKV_GPU_UNROLL
      for (std::ptrdiff_t block = 0; block < kFp8Blocks; ++block) {
        if (!has_codes(own, block)) continue;
        Gpu::copy_async(code_targets(own, &target.latent[2 * block], pass).codes,
                        vecs + block * kPanelVecs + own.vec(), exists);
      }
      if constexpr (kIsV4) {
        own.template copy<1>(&target.latent[Storage::kLatentPanels - 1], pass,
                             row + quantised_columns(Format, Storage::kLatent), exists);
      }
      if constexpr (kHasBlockScales) {
        // Each thread gets its own copy of the row's four scales.
        Gpu::copy_async(code_targets(own, target.latent, pass).spare,
                        vecs + Storage::kLatent / kVecBytes, exists);
      }
    } else {
      own.template copy<Storage::kLatentPanels>(target.latent, pass, row, exists);
    }
  }

  static LATENTKV_DEVICE void copy_rope(const Copy& own, Stage& target, int pass,
                                        const std::byte* row, bool exists) {
    if constexpr (kHasFp8Rope) {
      if (own.vec() >= kPanelCodeVecs) return;
      Gpu::copy_async(code_targets(own, &target.rope, pass).codes,
                      reinterpret_cast<const Vec16B*>(row) + own.vec(), exists);
    } else {
      own.template copy<1>(&target.rope, pass, row, exists);
    }
  }

  /// Only one FP8 tile is in flight at a time, so the next one is fetched into L2 meanwhile.
  LATENTKV_DEVICE void prefetch_next_tile(const AttentionParams& params,
                                          const KvCacheParams& cache) const {
    constexpr int kLineBytes = 128;
    constexpr int kLastByte = part_bytes(Format, Storage::kLatent) - 1;
    constexpr unsigned kLatentLanes = kLastByte / kLineBytes + 2;
    const Copy own = copy();
    LATENTKV_GPU_UNROLL
    for (int pass = 0; pass < Copy::kPasses; ++pass) {
      const KeyLocation key = locate(params, cache, own, pass);
      if (!key.exists() || own.vec() > kLatentLanes) continue;
      const int offset = min(static_cast<int>(own.vec()) * kLineBytes, kLastByte);
      const int rope_end = max(part_bytes(rope_format(Format), params.part(rope_part).width), 1);
      const std::byte* const rest = kIsV4 ? key.row(cache, key_part, 0).scales
                                          : key.address(cache, rope_part, 0) + rope_end - 1;
      Gpu::prefetch(own.vec() < kLatentLanes ? key.address(cache, key_part, 0) + offset : rest);
    }
  }

  LATENTKV_DEVICE void dequantise_row(Stage& stage, int pass) const {
    const Copy own = copy();
    // Backwards, because the first block's values overwrite the scales.
    LATENTKV_GPU_UNROLL
    for (std::ptrdiff_t block = kFp8Blocks - 1; block >= 0; --block) {
      if (!has_codes(own, block)) continue;
      float scale = 1;
      if constexpr (kIsV4) {
        const Vec16B* const pair = code_targets(own, stage.latent, pass).spare;
        const std::ptrdiff_t panel = 2 * block + own.vec() / kPanelCodeVecs;
        const std::ptrdiff_t first = (pending_ >> pass & 1U) != 0 ? Storage::kLatentPanels : 0;
        scale =
            e8m0_to_float(Gpu::load(reinterpret_cast<const std::uint8_t*>(pair) + first + panel));
      }
      if constexpr (kHasBlockScales) {
        const Vec16B* const scales = code_targets(own, stage.latent, pass).spare;
        scale = Gpu::load(reinterpret_cast<const float*>(scales) + block);
      }
      dequantise(code_targets(own, &stage.latent[2 * block], pass), scale);
    }
    if (kHasFp8Rope && own.vec() < kPanelCodeVecs) {
      dequantise(code_targets(own, &stage.rope, pass), 1);
    }
  }

  static LATENTKV_DEVICE void dequantise(const DequantTargets& targets, float scale) {
    const QuantVec stored{Gpu::load(targets.codes), 0};
    const int first_half = targets.codes_come_second ? 1 : 0;
    Gpu::store(targets.codes, dequantise_half(stored, first_half, scale));
    Gpu::store(targets.spare, dequantise_half(stored, 1 - first_half, scale));
  }

  static LATENTKV_DEVICE Vec16B dequantise_half(const QuantVec& stored, int half, float scale) {
    Vec16B values;
    LATENTKV_GPU_UNROLL
    for (int index = 0; index < 4; ++index) {
      const auto codes = static_cast<std::uint16_t>(stored.word(half, index / 2) >> index % 2 * 16);
      const std::uint32_t pair = Gpu::e4m3_to_f16(codes);
      if constexpr (Type == DType::f16) {
        static_assert(defers_scale(Format));
        values[index] = pair;
      } else {
        values[index] = Gpu::template pack<Type>(unpack<Gpu, DType::f16>(pair, 0) * scale,
                                                 unpack<Gpu, DType::f16>(pair, 1) * scale);
      }
    }
    return values;
  }

  unsigned split_ = 0;        ///< The number, in this block, of the next tile's split.
  int first_key_ = kQueries;  ///< Of the next tile.
  int entries_[Copy::kPasses] = {};
  /// kHasCodes while the tile last started awaits `finish`. In fp8_v4, bit p says whether the key
  /// of pass p is the second of its pair of scales.
  unsigned pending_ = 0;
};

}  // namespace latentkv::detail::gpu::sm90
