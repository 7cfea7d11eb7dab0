#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

#include "latentkv/io/checkpoint.hpp"
#include "support/backends.hpp"

namespace latentkv::testing {
namespace {

/// A packed MLA cache of one page.
struct Rows {
  Rows(CacheFormat format, int latent, int rope, int count)
      : layout(must(RowLayout::create(must(AttentionShape::absorbed(1, latent, rope, 1)), format))),
        bytes(layout.row_bytes() * count, std::byte{0xAB}),
        cache(must(CacheView::packed(layout, bytes, count))),
        slots(count) {
    std::iota(slots.begin(), slots.end(), 0);
  }

  Status write(const Backend& backend, const void* values, int stride) const {
    const InputView rows{values, DType::f32, stride, 0};
    return backend.write_cache(cache, slots, {rows, rows.from(0, 0, layout.key_dim())});
  }

  std::vector<float> gather(const Backend& backend) const {
    const int width = layout.key_dim() + layout.rope_dim();
    std::vector<float> values(slots.size() * width);
    const OutputView rows{values.data(), DType::f32, width, 0};
    must(backend.gather_cache(cache, slots, {rows, rows.from(0, 0, layout.key_dim())}));
    return values;
  }

  RowLayout layout;
  std::vector<std::byte> bytes;
  CacheView cache;
  std::vector<std::int64_t> slots;
};

std::vector<float> floats_of(const StoredTensor& tensor) {
  std::vector<float> values(tensor.bytes.size() / sizeof(float));
  std::memcpy(values.data(), tensor.bytes.data(), tensor.bytes.size());
  return values;
}

TEST_CASE("stored rows are byte for byte PyTorch's, FlashMLA's, vLLM's and ggml's") {
  struct Case {
    std::string name;
    CacheFormat format;
    int latent;
    int row_bytes;
    int rope = 64;
  };
  const Checkpoint fixture = must(Checkpoint::open(LATENTKV_FIXTURES "/cache_rows.safetensors"));
  const StoredTensor input = must(fixture.stored("rows"));
  for (const Case& test :
       {Case{"f16", CacheFormat::f16, 512, 1152}, Case{"bf16", CacheFormat::bf16, 512, 1152},
        Case{"fp8", CacheFormat::fp8, 512, 576}, Case{"fp8_fnuz", CacheFormat::fp8_fnuz, 512, 576},
        Case{"fp8_block", CacheFormat::fp8_block, 512, 656},
        Case{"fp8_block_odd", CacheFormat::fp8_block, 137, 276},
        Case{"q8_0", CacheFormat::q8_0, 512, 612}, Case{"q16", CacheFormat::q16, 512, 1160},
        Case{"fp8_v4", CacheFormat::fp8_v4, 512, 584, 0},
        Case{"fp8_row", CacheFormat::fp8_row, 128, 132, 0},
        Case{"mxfp8", CacheFormat::mxfp8, 512, 528, 0},
        Case{"nvfp4", CacheFormat::nvfp4, 512, 288, 0}}) {
    for (const BackendPtr& backend : all_backends()) {
      INFO(test.name << " on " << backend->name());
      Rows rows(test.format, test.latent, test.rope, static_cast<int>(input.shape[0]));
      rows.cache.fp8_scale = 0.3F;
      CHECK(rows.layout.row_bytes() == test.row_bytes);
      must(rows.write(*backend, floats_of(input).data(), static_cast<int>(input.shape[1])));
      CHECK(std::ranges::equal(rows.bytes, must(fixture.stored(test.name + ".bytes")).bytes));
      CHECK(std::ranges::equal(rows.gather(*backend),
                               floats_of(must(fixture.stored(test.name + ".values")))));
    }
  }
}

TEST_CASE("FlashMLA's padded fp8_v4 pages have all their codes, then all their scales") {
  constexpr int kPageBytes = 3 * 576;
  const RowLayout layout = Rows(CacheFormat::fp8_v4, 512, 0, 1).layout;
  std::vector<std::byte> memory(std::size_t{2} * kPageBytes);
  const CacheView cache = must(CacheView::padded(layout, memory, 2, kPageBytes));
  const std::vector<float> row(512, 448 * 4);
  const std::int64_t slot = 3;
  must(reference_backend()->write_cache(cache, {&slot, 1}, {{row.data()}}));
  CHECK(memory[kPageBytes + 575] == std::byte{0});
  CHECK(memory[kPageBytes + 576] == std::byte{0x7E});
  CHECK(memory[kPageBytes + 2 * 576 + 7] == std::byte{0});
  CHECK(memory[kPageBytes + 2 * 576 + 8] == std::byte{127 + 2});
  check_error(CacheView::padded(layout, memory, 2, 1167), {"page_bytes", "1168"});
  CacheView without_scales = cache;
  without_scales.scales = {};
  check_error(reference_backend()->write_cache(without_scales, {&slot, 1}, {{row.data()}}),
              {"cache.scales"});
}

TEST_CASE("every 8-bit and 16-bit code dequantises as in the reference, NaN included") {
  for (const CacheFormat format :
       {CacheFormat::fp8, CacheFormat::fp8_fnuz, CacheFormat::f16, CacheFormat::bf16}) {
    Rows rows(format, 256, 0, 256);
    for (int code = 0; code < std::ssize(rows.bytes) / 2; ++code) {
      detail::write_unaligned(rows.bytes.data(), code, static_cast<std::uint16_t>(code));
    }
    const std::vector<float> expected = rows.gather(*reference_backend());
    for (const BackendPtr& backend : cpu_backends()) {
      INFO(to_string(format) << " on " << backend->name());
      CHECK(std::ranges::equal(rows.gather(*backend), expected, [](float found, float wanted) {
        return found == wanted || (std::isnan(found) && std::isnan(wanted));
      }));
    }
  }
}

TEST_CASE("values beyond a format's range saturate") {
  const std::array<float, 32> values = {1e30F, -detail::kInfinity};
  const auto extremes = [&](CacheFormat format) {
    const Rows rows(format, 32, 0, 1);
    must(rows.write(*reference_backend(), values.data(), 0));
    const std::vector<float> stored = rows.gather(*reference_backend());
    CHECK(std::ranges::all_of(stored, [](float value) { return std::isfinite(value); }));
    return std::array{stored[0], stored[1]};
  };
  CHECK(extremes(CacheFormat::f16) == std::array{65504.0F, -65504.0F});
  CHECK(extremes(CacheFormat::fp8) == std::array{448.0F, -448.0F});
  CHECK(extremes(CacheFormat::fp8_fnuz) == std::array{240.0F, -240.0F});
  CHECK(extremes(CacheFormat::q8_0) == std::array{127 * 65504.0F, -127 * 65504.0F});
  CHECK(extremes(CacheFormat::q16)[1] < -3e38F);
  CHECK(extremes(CacheFormat::bf16)[1] < -3e38F);
  CHECK(extremes(CacheFormat::fp8_block)[1] < -2e38F);
}

TEST_CASE("a format that does not suit the shape is refused") {
  const AttentionShape odd_rope = must(AttentionShape::absorbed(4, 512, 16, 1));
  const AttentionShape grouped = must(AttentionShape::grouped(4, 2, 64, 64, 1));
  check_error(RowLayout::create(odd_rope, CacheFormat::q8_0), {"q8_0", "rope", "16", "32"});
  check_error(RowLayout::create(grouped, CacheFormat::fp8_block), {"fp8_block", "MLA"});
  check_error(parse_cache_format("int4"), {"int4", "q8_0"});
}

TEST_CASE("slot -1 is skipped by write and copy, and gathers as zeros") {
  for (const BackendPtr& backend : all_backends()) {
    Rows rows(CacheFormat::f32, 1, 1, 3);
    must(rows.write(*backend, std::array<float, 6>{1, 2, 3, 4, 5, 6}.data(), 2));
    rows.slots = {-1, 0, -1};
    must(rows.write(*backend, std::array<float, 6>{9, 9, 7, 8, 9, 9}.data(), 2));
    using Slots = std::vector<std::int64_t>;
    must(backend->copy_cache(rows.cache, Slots{1, -1, 2, 0}, rows.cache, Slots{2, 0, -1, 1}));
    rows.slots = {0, 1, -1, 2};
    CHECK(rows.gather(*backend) == std::vector<float>{7, 8, 7, 8, 0, 0, 3, 4});
  }
}

TEST_CASE("a write or copy with one bad slot changes nothing") {
  const BackendPtr backend = must(cpu_backend());
  Rows rows(CacheFormat::bf16, 2, 0, 3);
  const std::vector<std::byte> before = rows.bytes;
  rows.slots = {0, 3};
  check_error(rows.write(*backend, std::array<float, 4>{}.data(), 2), {"slots[1] is 3", "-1 to 2"});
  const Rows other(CacheFormat::bf16, 2, 0, 4);
  must(other.write(*backend, std::array<float, 8>{}.data(), 2));
  check_error(backend->copy_cache(other.cache, rows.slots, rows.cache, rows.slots), {"to[1] is 3"});
  const Rows narrower(CacheFormat::fp8, 2, 0, 4);
  check_error(backend->copy_cache(narrower.cache, rows.slots, rows.cache, rows.slots),
              {"bf16", "fp8"});
  CHECK(std::ranges::equal(rows.bytes, before));
}

}  // namespace
}  // namespace latentkv::testing
