// Copies or converts one row of Q or KV into a shared memory tile. Neighbouring lanes load
// neighbouring 16-byte vectors of the row, so loads are coalesced and stores have no bank
// conflicts.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "gpu/attention/cache_codecs.hpp"
#include "gpu/attention/params.hpp"

namespace latentkv::detail::gpu {

/// This thread's share of one row. A row that does not exist, and the columns beyond a part's
/// width, are filled with zeros.
template <class Gpu, class Tiling, DType Type>
class RowLoader {
 public:
  static constexpr int kLanes = Tiling::kLanesPerKey;

  /// The address of each part's row. None is read unless the row exists.
  struct Sources {
    const std::byte* rows[3];
    bool exist;
  };

  /// A row staged in registers.
  struct Vecs {
    Vec16B at[Tiling::kParts][ceil_div(Tiling::kKey, kVecValues* kLanes)];
  };

  LATENTKV_DEVICE int index() const { return static_cast<int>(thread_ / kLanes); }
  LATENTKV_DEVICE int lane() const { return static_cast<int>(thread_ % kLanes); }

  // For aligned rows that are already of `Type`.

  LATENTKV_DEVICE void copy_async(const AttentionParams& params, const Sources& sources,
                                  std::uint16_t* tile) const {
    for_each_vec<Tiling::kParts>([&](int part, int /*pass*/, int column) {
      Gpu::copy_async(target(tile, part, column), source(sources, part, column),
                      is_stored(params, sources, part, column));
    });
  }

  template <int Parts>
  LATENTKV_DEVICE void load(const AttentionParams& params, const Sources& sources,
                            Vecs& vecs) const {
    for_each_vec<Parts>([&](int part, int pass, int column) {
      vecs.at[part][pass] = is_stored(params, sources, part, column)
                                ? Gpu::load(source(sources, part, column))
                                : Vec16B{};
    });
  }

  template <int Parts>
  LATENTKV_DEVICE void store(const Vecs& vecs, std::uint16_t* tile) const {
    for_each_vec<Parts>([&](int part, int pass, int column) {
      Gpu::store(target(tile, part, column), vecs.at[part][pass]);
    });
  }

  // For rows of another type or alignment.

  LATENTKV_DEVICE void convert_query(DType type, const std::byte* row, int part, int width,
                                     std::uint16_t* tile) const {
    LATENTKV_GPU_NO_UNROLL
    for (int column = lane() * kVecValues; column < Tiling::columns(part);
         column += kLanes * kVecValues) {
      float values[kVecValues] = {};
      if (column < width) {
        LATENTKV_GPU_UNROLL
        for (int value = 0; value < kVecValues; ++value) {
          values[value] = load_float<Gpu>(type, row, column + value);
        }
      }
      Gpu::store(target(tile, part, column), pack_vec<Gpu, Type>(values));
    }
  }

  /// `row` is null if the key does not exist. A format's residual goes into the next tile.
  LATENTKV_DEVICE void convert_key(const CachePart& stored, PartAddress row, int part,
                                   std::uint16_t* tile) const {
    Vec16B* const first = target(tile, part, 0);
    const int columns = Tiling::columns(part);
    constexpr bool kHasScalePlanes = Type == DType::bf16 && Tiling::kStoredValue == 0;
    with_codec<Gpu, kHasScalePlanes>(
        stored.format, [&](auto codec) { convert<decltype(codec)>(stored, row, columns, first); });
  }

  /// Multiplies a query row that has just been stored by the largest power of two that f16 allows,
  /// and returns the inverse. Every lane of the warp must call it.
  LATENTKV_DEVICE float scale_up_f16_query(std::uint16_t* tile) const {
    constexpr int kMaxExponent = 30;  // Biased; 31 means infinity.
    int exponent = 1;
    for_each_vec<2>([&](int part, int /*pass*/, int column) {
      const Vec16B vec = Gpu::load(target(tile, part, column));
      LATENTKV_GPU_UNROLL
      for (int value = 0; value < kVecValues; ++value) {
        const std::uint32_t bits = vec[value / 2] >> value % 2 * 16;
        exponent = max(exponent, static_cast<int>((bits & 0x7C00) >> 10));
      }
    });
    const int shift = max(kMaxExponent - warp_reduce_max<Gpu, kLanes>(exponent), 0);
    for_each_vec<2>([&](int part, int /*pass*/, int column) {
      const Vec16B vec = Gpu::load(target(tile, part, column));
      float values[kVecValues];
      LATENTKV_GPU_UNROLL
      for (int value = 0; value < kVecValues; ++value) {
        values[value] = unpack<Gpu, Type>(vec[value / 2], value % 2) * power_of_two(shift);
      }
      Gpu::store(target(tile, part, column), pack_vec<Gpu, Type>(values));
    });
    return power_of_two(-shift);
  }

 private:
  /// Calls visit(part, pass, column in the part) for each of this thread's vectors.
  template <int Parts, class Visit>
  LATENTKV_DEVICE void for_each_vec(const Visit& visit) const {
    constexpr int kPassColumns = kLanes * kVecValues;
    LATENTKV_GPU_UNROLL
    for (int part = 0; part < Parts; ++part) {
      LATENTKV_GPU_UNROLL
      for (int pass = 0; pass < ceil_div(Tiling::kKey, kPassColumns); ++pass) {
        const int column = pass * kPassColumns + lane() * kVecValues;
        if (column < Tiling::columns(part)) visit(part, pass, column);
      }
    }
  }

  static LATENTKV_DEVICE bool is_stored(const AttentionParams& params, const Sources& sources,
                                        int part, int column) {
    return sources.exist && column < params.part(part).width;
  }

  /// A part that the row lacks has the key's address, so this never offsets a null pointer.
  static LATENTKV_DEVICE const Vec16B* source(const Sources& sources, int part, int column) {
    return reinterpret_cast<const Vec16B*>(sources.rows[part]) +
           static_cast<unsigned>(column) / kVecValues;
  }

  LATENTKV_DEVICE Vec16B* target(std::uint16_t* tile, int part, int column) const {
    const int offset = index() * Tiling::kStride + Tiling::first_column(part) + column;
    return reinterpret_cast<Vec16B*>(tile + offset);
  }

  template <class RowCodec>
  LATENTKV_DEVICE void convert(const CachePart& stored, PartAddress row, int columns,
                               Vec16B* targets) const {
    // FP8 rows are usually aligned, so two of their loads can be in flight at once.
    constexpr int kLoadsPerIter = std::is_same_v<RowCodec, Fp8Codec<Gpu>> ? 2 : 1;
    constexpr int kPassColumns = kLanes * RowCodec::kOutputVecs * kVecValues;
    const int width = row.codes == nullptr ? 0 : stored.width;
    LATENTKV_GPU_NO_UNROLL
    for (int first = lane() * RowCodec::kOutputVecs * kVecValues; first < columns;
         first += kLoadsPerIter * kPassColumns) {
      QuantVec vecs[kLoadsPerIter] = {};
      LATENTKV_GPU_UNROLL
      for (int pass = 0; pass < kLoadsPerIter; ++pass) {
        const int column = first + pass * kPassColumns;
        if (column < width) vecs[pass] = RowCodec::read(stored, row, column);
      }
      LATENTKV_GPU_UNROLL
      for (int pass = 0; pass < kLoadsPerIter; ++pass) {
        const int column = first + pass * kPassColumns;
        if (column >= columns) continue;
        if constexpr (RowCodec::kIsQuantised) {
          store_dequantised<RowCodec>(vecs[pass], stored.format, targets + column / kVecValues);
        } else {
          Gpu::store(targets + column / kVecValues, vecs[pass].codes);
        }
      }
    }
  }

  template <class RowCodec>
  LATENTKV_DEVICE void store_dequantised(const QuantVec& vec, CacheFormat format,
                                         Vec16B* targets) const {
    LATENTKV_GPU_NO_UNROLL
    for (int pass = 0; pass < RowCodec::kOutputVecs; ++pass) {
      // Lanes four apart would conflict in a bank, so they store their halves in opposite order.
      const int half = (pass + lane() / 4) % RowCodec::kOutputVecs;
      float values[kVecValues];
      RowCodec::dequantise(vec, format, half, values);
      const Vec16B rounded = pack_vec<Gpu, Type>(values);
      Gpu::store(targets + half, rounded);
      if constexpr (RowCodec::kHasResidual) {
        LATENTKV_GPU_UNROLL
        for (int value = 0; value < kVecValues; ++value) {
          values[value] -= unpack<Gpu, Type>(rounded[value / 2], value % 2);
        }
        Gpu::store(targets + half + Tiling::kTileElements / kVecValues,
                   pack_vec<Gpu, Type>(values));
      }
    }
  }

  unsigned thread_ = Gpu::reload(Gpu::thread());
};

}  // namespace latentkv::detail::gpu
