// Each format's comment lists a block's fields in order, with their sizes in bytes. `d` and `m` are
// f16 numbers: the block's scale and its offset.
#include "gguf_blocks.hpp"

#include <array>

namespace latentkv::detail {
namespace {

using Bytes = const std::uint8_t*;

float f16_at(Bytes bytes) {
  return f16_to_float(read_unaligned<std::uint16_t>(bytes));
}

/// Field `index` of an array of `Bits`-bit fields in ggml's order. The array is made of runs of
/// `Run` bytes. A run's first `Run` fields are the lowest bits of its bytes, the next `Run` fields
/// the bits above those, and so on.
template <unsigned Bits, unsigned Run>
int field(Bytes bytes, unsigned index) {
  constexpr unsigned kPerRun = Run * 8 / Bits;
  const unsigned byte = bytes[index / kPerRun * Run + index % Run];
  return static_cast<int>((byte >> (index % kPerRun / Run * Bits)) & ((1U << Bits) - 1));
}

/// Writes `level(i) * scale + offset` for the `Count` values of sub-block `sub`.
template <unsigned Count, class Level>
void write_sub_block(float* values, unsigned sub, float scale, float offset, const Level& level) {
  for (unsigned i = sub * Count; i < (sub + 1) * Count; ++i) {
    values[i] = static_cast<float>(level(i)) * scale + offset;
  }
}

/// d, codes 16.
void q4_0(Bytes block, float* values) {
  write_sub_block<32>(values, 0, f16_at(block), 0,
                      [&](unsigned i) { return field<4, 16>(block + 2, i) - 8; });
}

/// d, m, codes 16.
void q4_1(Bytes block, float* values) {
  write_sub_block<32>(values, 0, f16_at(block), f16_at(block + 2),
                      [&](unsigned i) { return field<4, 16>(block + 4, i); });
}

/// High bits 4, low bits 16.
int five_bit_code(Bytes codes, unsigned i) {
  return field<1, 1>(codes, i) << 4 | field<4, 16>(codes + 4, i);
}

/// d, codes 20.
void q5_0(Bytes block, float* values) {
  write_sub_block<32>(values, 0, f16_at(block), 0,
                      [&](unsigned i) { return five_bit_code(block + 2, i) - 16; });
}

/// d, m, codes 20.
void q5_1(Bytes block, float* values) {
  write_sub_block<32>(values, 0, f16_at(block), f16_at(block + 2),
                      [&](unsigned i) { return five_bit_code(block + 4, i); });
}

/// d, signed codes 32.
void q8_0(Bytes block, float* values) {
  write_sub_block<32>(values, 0, f16_at(block), 0,
                      [&](unsigned i) { return read_unaligned<std::int8_t>(block + 2, i); });
}

/// Scale and min of each sub-block 16, codes 64, d, m.
void q2_k(Bytes block, float* values) {
  const float d = f16_at(block + 80);
  const float m = f16_at(block + 82);
  for (unsigned sub = 0; sub < 16; ++sub) {
    write_sub_block<16>(values, sub, d * static_cast<float>(block[sub] & 0xF),
                        -m * static_cast<float>(block[sub] >> 4),
                        [&](unsigned i) { return field<2, 32>(block + 16, i); });
  }
}

/// High bits 32, low bits 64, the scales' low bits 8 and high bits 4, d.
void q3_k(Bytes block, float* values) {
  const float d = f16_at(block + 108);
  for (unsigned sub = 0; sub < 16; ++sub) {
    const int scale = (field<2, 4>(block + 104, sub) << 4 | field<4, 8>(block + 96, sub)) - 32;
    write_sub_block<16>(values, sub, d * static_cast<float>(scale), 0, [&](unsigned i) {
      return (field<1, 32>(block, i) << 2 | field<2, 32>(block + 32, i)) - 4;
    });
  }
}

/// Q4_K and Q5_K start with d, m, and 12 bytes of 6-bit scales and mins. Bytes 0 to 3 and 4 to 7
/// hold the first four of each, and in their top bits the high bits of the other four, whose low
/// nibbles are in bytes 8 to 11.
template <class Level>
void write_with_six_bit_scales(Bytes block, float* values, const Level& level) {
  const float d = f16_at(block);
  const float m = f16_at(block + 2);
  const Bytes packed = block + 4;
  for (unsigned sub = 0; sub < 8; ++sub) {
    const auto six_bits = [&](unsigned which) {
      const int byte = packed[4 * which + sub % 4];
      const int nibble = field<4, 4>(packed + 8, 4 * which + sub % 4);
      return static_cast<float>(sub < 4 ? byte & 0x3F : (byte >> 6) << 4 | nibble);
    };
    write_sub_block<32>(values, sub, d * six_bits(0), -m * six_bits(1), level);
  }
}

/// Scales 16, codes 128.
void q4_k(Bytes block, float* values) {
  write_with_six_bit_scales(block, values, [&](unsigned i) { return field<4, 32>(block + 16, i); });
}

/// Scales 16, high bits 32, low bits 128.
void q5_k(Bytes block, float* values) {
  write_with_six_bit_scales(block, values, [&](unsigned i) {
    return field<1, 32>(block + 16, i) << 4 | field<4, 32>(block + 48, i);
  });
}

/// Low bits 128, high bits 64, signed scales 16, d.
void q6_k(Bytes block, float* values) {
  const float d = f16_at(block + 208);
  for (unsigned sub = 0; sub < 16; ++sub) {
    const float scale = d * static_cast<float>(read_unaligned<std::int8_t>(block + 192, sub));
    write_sub_block<16>(values, sub, scale, 0, [&](unsigned i) {
      return (field<2, 32>(block + 128, i) << 4 | field<4, 64>(block, i)) - 32;
    });
  }
}

/// The levels that the 4-bit codes of IQ4_NL and IQ4_XS stand for.
constexpr std::array<int, 16> kIq4Levels = {-127, -104, -83, -65, -49, -35, -22, -10,
                                            1,    13,   25,  38,  53,  69,  89,  113};

/// d, codes 16.
void iq4_nl(Bytes block, float* values) {
  write_sub_block<32>(values, 0, f16_at(block), 0,
                      [&](unsigned i) { return kIq4Levels[field<4, 16>(block + 2, i)]; });
}

/// d, the scales' high bits 2 and low bits 4, codes 128.
void iq4_xs(Bytes block, float* values) {
  const float d = f16_at(block);
  for (unsigned sub = 0; sub < 8; ++sub) {
    const int scale = (field<2, 1>(block + 2, sub) << 4 | field<4, 1>(block + 4, sub)) - 32;
    write_sub_block<32>(values, sub, d * static_cast<float>(scale), 0,
                        [&](unsigned i) { return kIq4Levels[field<4, 16>(block + 8, i)]; });
  }
}

constexpr GgufType kTypes[] = {
    {0, "F32", 1, 4},
    {1, "F16", 1, 2},
    {2, "Q4_0", 32, 18, q4_0},
    {3, "Q4_1", 32, 20, q4_1},
    {6, "Q5_0", 32, 22, q5_0},
    {7, "Q5_1", 32, 24, q5_1},
    {8, "Q8_0", 32, 34, q8_0},
    {10, "Q2_K", 256, 84, q2_k},
    {11, "Q3_K", 256, 110, q3_k},
    {12, "Q4_K", 256, 144, q4_k},
    {13, "Q5_K", 256, 176, q5_k},
    {14, "Q6_K", 256, 210, q6_k},
    {15, "Q8_K", 256, 292},
    {16, "IQ2_XXS", 256, 66},
    {17, "IQ2_XS", 256, 74},
    {18, "IQ3_XXS", 256, 98},
    {19, "IQ1_S", 256, 50},
    {20, "IQ4_NL", 32, 18, iq4_nl},
    {21, "IQ3_S", 256, 110},
    {22, "IQ2_S", 256, 82},
    {23, "IQ4_XS", 256, 136, iq4_xs},
    {24, "I8", 1, 1},
    {25, "I16", 1, 2},
    {26, "I32", 1, 4},
    {27, "I64", 1, 8},
    {28, "F64", 1, 8},
    {29, "IQ1_M", 256, 56},
    {30, "BF16", 1, 2},
    {34, "TQ1_0", 256, 54},
    {35, "TQ2_0", 256, 66},
    {39, "MXFP4", 32, 17},
    {40, "NVFP4", 64, 36},
    {41, "Q1_0", 128, 18},
};

}  // namespace

const GgufType* gguf_type(std::uint32_t number) {
  for (const GgufType& type : kTypes) {
    if (type.number == number) return &type;
  }
  return nullptr;
}

const GgufType* readable_block_type(std::string_view name) {
  for (const GgufType& type : kTypes) {
    if (type.name == name && type.dequantise != nullptr) return &type;
  }
  return nullptr;
}

std::string readable_block_types() {
  std::string list;
  for (const GgufType& type : kTypes) {
    if (type.dequantise != nullptr) list += concat(list.empty() ? "" : ", ", type.name);
  }
  return list;
}

Result<Tensor> dequantise_blocks(const GgufType& type, const StoredTensor& tensor) {
  const auto* const bytes = reinterpret_cast<Bytes>(tensor.bytes.data());
  const std::size_t blocks = tensor.bytes.size() / type.block_bytes;
  return make_tensor(DType::f32, tensor.shape, [&](void* data) {
    for (std::size_t block = 0; block < blocks; ++block) {
      type.dequantise(bytes + block * type.block_bytes,
                      static_cast<float*>(data) + block * type.block_values);
    }
  });
}

}  // namespace latentkv::detail
