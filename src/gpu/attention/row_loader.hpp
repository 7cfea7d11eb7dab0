// The ways in which a row of a key tile is filled. Neighbouring lanes share a row and take its
// 16-byte units in turn, so that loads are coalesced and stores meet no bank twice.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "gpu/attention/cache_codecs.hpp"
#include "gpu/attention/call.hpp"

namespace latentkv::detail::gpu {

/// This thread's share of one row. A row that does not exist, and the columns beyond a part's
/// width, give zeros.
template <class Gpu, class Tiling, DType Type>
class TileRow {
 public:
  static constexpr int kLanes = Tiling::kLanesPerKey;

  /// Each part's row. They are not read unless the row exists.
  struct Sources {
    const std::byte* rows[3];
    bool exist;
  };

  /// A row on its way through registers.
  struct Units {
    Unit at[Tiling::kParts][ceil_div(Tiling::kKey, kOctet* kLanes)];
  };

  LATENTKV_DEVICE int index() const { return static_cast<int>(thread_ / kLanes); }
  LATENTKV_DEVICE int lane() const { return static_cast<int>(thread_ % kLanes); }

  // For aligned rows that are already of `Type`.

  LATENTKV_DEVICE void copy_async(const Call& call, const Sources& sources,
                                  std::uint16_t* tile) const {
    for_each_unit<Tiling::kParts>([&](int part, int /*turn*/, int column) {
      Gpu::copy_async(target(tile, part, column), source(sources, part, column),
                      is_stored(call, sources, part, column));
    });
  }

  template <int Parts>
  LATENTKV_DEVICE void load(const Call& call, const Sources& sources, Units& units) const {
    for_each_unit<Parts>([&](int part, int turn, int column) {
      units.at[part][turn] = is_stored(call, sources, part, column)
                                 ? Gpu::load(source(sources, part, column))
                                 : Unit{};
    });
  }

  template <int Parts>
  LATENTKV_DEVICE void store(const Units& units, std::uint16_t* tile) const {
    for_each_unit<Parts>([&](int part, int turn, int column) {
      Gpu::store(target(tile, part, column), units.at[part][turn]);
    });
  }

  // For any other.

  LATENTKV_DEVICE void convert_query(DType type, const std::byte* row, int part, int width,
                                     std::uint16_t* tile) const {
    LATENTKV_GPU_NO_UNROLL
    for (int column = lane() * kOctet; column < Tiling::columns(part); column += kLanes * kOctet) {
      float values[kOctet] = {};
      if (column < width) {
        LATENTKV_GPU_UNROLL
        for (int value = 0; value < kOctet; ++value) {
          values[value] = load_float<Gpu>(type, row, column + value);
        }
      }
      Gpu::store(target(tile, part, column), pack_octet<Gpu, Type>(values));
    }
  }

  /// `row` is null if it does not exist. A format's remainder goes into the next tile.
  LATENTKV_DEVICE void convert_key(const Call& call, const std::byte* row, int part,
                                   std::uint16_t* tile) const {
    const CachePart& stored = call.parts[part];
    Unit* const first = target(tile, part, 0);
    const int columns = Tiling::columns(part);
    if (is_16_bit_float(stored.format)) return convert<HalfCodec<Gpu>>(stored, row, columns, first);
    if (stored.format == CacheFormat::q8_0)
      return convert<Q8Codec<Gpu>>(stored, row, columns, first);
    if (stored.format == CacheFormat::q16)
      return convert<Q16Codec<Gpu>>(stored, row, columns, first);
    convert<Fp8Codec<Gpu>>(stored, row, columns, first);
  }

  /// Multiplies a query row that has just been stored by the largest power of two that f16 allows,
  /// and returns the inverse. Every lane of the warp must call it.
  LATENTKV_DEVICE float enlarge_f16_query(std::uint16_t* tile) const {
    constexpr int kLargestExponent = 30;  // Biased. The next is infinity's.
    int exponent = 1;
    for_each_unit<2>([&](int part, int /*turn*/, int column) {
      const Unit unit = Gpu::load(target(tile, part, column));
      LATENTKV_GPU_UNROLL
      for (int value = 0; value < kOctet; ++value) {
        const std::uint32_t bits = unit[value / 2] >> value % 2 * 16;
        exponent = most(exponent, static_cast<int>((bits & 0x7C00) >> 10));
      }
    });
    const int shift = most(kLargestExponent - largest_of_lanes<Gpu, kLanes>(exponent), 0);
    for_each_unit<2>([&](int part, int /*turn*/, int column) {
      const Unit unit = Gpu::load(target(tile, part, column));
      float values[kOctet];
      LATENTKV_GPU_UNROLL
      for (int value = 0; value < kOctet; ++value) {
        values[value] = unpack<Gpu, Type>(unit[value / 2], value % 2) * power_of_two(shift);
      }
      Gpu::store(target(tile, part, column), pack_octet<Gpu, Type>(values));
    });
    return power_of_two(-shift);
  }

 private:
  /// Calls visit(part, turn, column in the part) for each of this thread's units.
  template <int Parts, class Visit>
  LATENTKV_DEVICE void for_each_unit(const Visit& visit) const {
    constexpr int kTurnColumns = kLanes * kOctet;
    LATENTKV_GPU_UNROLL
    for (int part = 0; part < Parts; ++part) {
      LATENTKV_GPU_UNROLL
      for (int turn = 0; turn < ceil_div(Tiling::kKey, kTurnColumns); ++turn) {
        const int column = turn * kTurnColumns + lane() * kOctet;
        if (column < Tiling::columns(part)) visit(part, turn, column);
      }
    }
  }

  static LATENTKV_DEVICE bool is_stored(const Call& call, const Sources& sources, int part,
                                        int column) {
    return sources.exist && column < call.parts[part].width;
  }

  /// An absent part has the key's row, so this never steps from null.
  static LATENTKV_DEVICE const Unit* source(const Sources& sources, int part, int column) {
    return reinterpret_cast<const Unit*>(sources.rows[part]) +
           static_cast<unsigned>(column) / kOctet;
  }

  LATENTKV_DEVICE Unit* target(std::uint16_t* tile, int part, int column) const {
    const int offset = index() * Tiling::kStride + Tiling::first_column(part) + column;
    return reinterpret_cast<Unit*>(tile + offset);
  }

  template <class Codec>
  LATENTKV_DEVICE void convert(const CachePart& stored, const std::byte* row, int columns,
                               Unit* targets) const {
    // Only FP8 rows are commonly aligned, so that their loads can be under way together.
    constexpr int kLoadsAtOnce = std::is_same_v<Codec, Fp8Codec<Gpu>> ? 2 : 1;
    constexpr int kTurnColumns = kLanes * Codec::kOctets * kOctet;
    const int width = row == nullptr ? 0 : stored.width;
    LATENTKV_GPU_NO_UNROLL
    for (int first = lane() * Codec::kOctets * kOctet; first < columns;
         first += kLoadsAtOnce * kTurnColumns) {
      StoredUnit units[kLoadsAtOnce] = {};
      LATENTKV_GPU_UNROLL
      for (int turn = 0; turn < kLoadsAtOnce; ++turn) {
        const int column = first + turn * kTurnColumns;
        if (column < width) units[turn] = Codec::read(stored, row, column);
      }
      LATENTKV_GPU_UNROLL
      for (int turn = 0; turn < kLoadsAtOnce; ++turn) {
        const int column = first + turn * kTurnColumns;
        if (column >= columns) continue;
        if constexpr (Codec::kIsQuantised) {
          store_decoded<Codec>(units[turn], stored.format, targets + column / kOctet);
        } else {
          Gpu::store(targets + column / kOctet, units[turn].codes);
        }
      }
    }
  }

  template <class Codec>
  LATENTKV_DEVICE void store_decoded(const StoredUnit& unit, CacheFormat format,
                                     Unit* targets) const {
    LATENTKV_GPU_NO_UNROLL
    for (int turn = 0; turn < Codec::kOctets; ++turn) {
      // Lanes four apart would meet in a bank, so they take their two octets in opposite order.
      const int octet = (turn + lane() / 4) % Codec::kOctets;
      float values[kOctet];
      Codec::decode(unit, format, octet, values);
      const Unit rounded = pack_octet<Gpu, Type>(values);
      Gpu::store(targets + octet, rounded);
      if constexpr (Codec::kHasRemainder) {
        LATENTKV_GPU_UNROLL
        for (int value = 0; value < kOctet; ++value) {
          values[value] -= unpack<Gpu, Type>(rounded[value / 2], value % 2);
        }
        Gpu::store(targets + octet + Tiling::kTileElements / kOctet, pack_octet<Gpu, Type>(values));
      }
    }
  }

  unsigned thread_ = Gpu::anew(Gpu::thread());
};

}  // namespace latentkv::detail::gpu
