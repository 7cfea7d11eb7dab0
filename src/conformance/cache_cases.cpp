#include "conformance/cache_cases.hpp"

#include <cstddef>
#include <cstdint>
#include <vector>

#include "conformance/random_norm_rope.hpp"
#include "conformance/suite.hpp"
#include "latentkv/kernels/reference.hpp"

namespace latentkv::conformance {
namespace {

constexpr int kTokens = 4;
using Slots = std::vector<std::int64_t>;

/// A cache of twelve slots, filled with 0xFF, that starts `misalignment` bytes past an aligned
/// address.
class SmallCache {
 public:
  SmallCache(const RowLayout& layout, int misalignment)
      : layout_(layout),
        misalignment_(misalignment),
        memory_(misalignment + layout.row_bytes() * kSlots, std::byte{0xFF}) {}

  std::span<std::byte> bytes() { return memory_; }

  Result<CacheView> view(const DeviceMirror& mirror) {
    LATENTKV_ASSIGN(CacheView cache, CacheView::packed(layout_, bytes().subspan(misalignment_), 3));
    cache.fp8_scale = 0.3F;
    cache.fp8_value_scale = 0.02F;
    return mirror(cache);
  }

 private:
  static constexpr int kSlots = 12;

  RowLayout layout_;
  int misalignment_;
  std::vector<std::byte> memory_;
};

int draw_misalignment(Random& random) {
  return random.pick({0, 0, 1, 2, 4});
}

/// Writes, copies and gathers tokens. Returns the bytes of the cache and of the gathered tokens.
Result<std::vector<std::byte>> round_trip(Random random, const RowLayout& layout,
                                          const BackendPtr& backend) {
  const Slots written = {7, -1, 0, 4};
  // With the second list, one copy reads a slot that an earlier copy wrote, and another overwrites
  // a slot that an earlier copy read.
  const Slots copied = random.pick({Slots{11, 2, -1, 5}, Slots{0, 2, 5, 7}});
  const Slots read = {5, 0, -1, copied[0]};
  const auto draw = [&](int heads, int width) {
    return RandomArray(random, draw_activation_type(random), kTokens, heads, width);
  };
  RandomArray key = draw(layout.num_kv_heads(), layout.key_dim());
  RandomArray rope = draw(1, layout.rope_dim());
  RandomArray value = draw(layout.num_kv_heads(), layout.stored_value_dim());
  SmallCache memory(layout, draw_misalignment(random));

  DeviceMirror mirror(backend);
  LATENTKV_TRY(add_all(mirror, key.bytes(), rope.bytes(), value.bytes(), memory.bytes(),
                       std::span(written), std::span(copied), std::span(read)));
  const auto slots = [&](const Slots& list) { return mirror(std::span(list)); };
  LATENTKV_ASSIGN(const CacheView cache, memory.view(mirror));
  const TokenRows<OutputView> rows{mirror(key.view()), mirror(rope.view()), mirror(value.view())};
  LATENTKV_TRY(backend->write_cache(cache, slots(written), {rows.key, rows.rope, rows.value}));
  LATENTKV_TRY(backend->copy_cache(cache, slots(written), cache, slots(copied)));
  LATENTKV_TRY(backend->gather_cache(cache, slots(read), rows));
  LATENTKV_TRY(mirror.fetch());

  std::vector<std::byte> bytes;
  for (const std::span part : {memory.bytes(), key.bytes(), rope.bytes(), value.bytes()}) {
    bytes.insert(bytes.end(), part.begin(), part.end());
  }
  return bytes;
}

Result<RowLayout> latent_layout(CacheFormat format, int rank, int rope) {
  LATENTKV_ASSIGN(const AttentionShape shape, AttentionShape::absorbed(1, rank, rope, 1));
  return RowLayout::create(shape, format);
}

/// Draws widths that `format` accepts, odd ones included if it allows them. `format` must accept
/// rank 512 with rope 0 or 64.
RowLayout draw_latent_layout(Random& random, CacheFormat format) {
  const bool any_width = latent_layout(format, 21, 6).ok();
  while (true) {
    const int rank = any_width ? random.pick({21, 131, 512}) : random.pick({32, 64, 512});
    const int rope = any_width ? random.pick({0, 6, 64}) : random.pick({0, 64});
    const Result<RowLayout> layout = latent_layout(format, rank, rope);
    if (layout.ok()) return *layout;
  }
}

/// The inputs of `write_latents`: for each token, a latent followed by a rope key.
struct NewLatents {
  RowLayout layout;
  RandomArray projected;
  RandomNormRope norm_rope;
  float scale;
  int misalignment;

  int rank() const { return layout.key_dim(); }

  /// The unfused result: the reference applies the norm and RoPE separately, in f32, with no cache.
  Result<RandomArray> transformed() {
    const BackendPtr reference = reference_backend();
    const DeviceMirror host(reference);
    RandomArray result = projected.to_f32();
    const OutputView rope = result.view().from(0, 0, rank());
    LATENTKV_TRY(reference->transform_rows(
        {result.input(), result.view(), kTokens, 1, rank(), norm_rope.norm(host), {}, scale}));
    if (layout.rope_dim() == 0) return result;
    LATENTKV_TRY(reference->transform_rows(
        {rope, rope, kTokens, 1, layout.rope_dim(), {}, norm_rope.rotation(host)}));
    return result;
  }

  /// Writes the tokens on `backend`, then gathers and dequantises them with the reference.
  Result<RandomArray> written_by(const BackendPtr& backend, std::span<const std::int64_t> slots) {
    SmallCache memory(layout, misalignment);
    DeviceMirror mirror(backend);
    LATENTKV_TRY(add_all(mirror, projected.bytes(), memory.bytes(), slots));
    LATENTKV_TRY(norm_rope.add_to(mirror));
    LATENTKV_ASSIGN(const CacheView cache, memory.view(mirror));
    const InputView input = mirror(projected.input());
    LATENTKV_TRY(backend->write_latents(cache, mirror(slots),
                                        {input, input.from(0, 0, rank()), norm_rope.norm(mirror),
                                         norm_rope.rotation(mirror), scale}));
    LATENTKV_TRY(mirror.fetch());

    const BackendPtr reference = reference_backend();
    RandomArray result = projected.to_f32();
    LATENTKV_ASSIGN(const CacheView fetched, memory.view(DeviceMirror(reference)));
    LATENTKV_TRY(
        reference->gather_cache(fetched, slots, {result.view(), result.view().from(0, 0, rank())}));
    return result;
  }
};

}  // namespace

Status check_round_trip(Random& random, const BackendPtr& backend) {
  const ProblemSpec spec = draw_attention_case(random.bits());
  LATENTKV_ASSIGN(const RowLayout layout, RowLayout::create(spec.shape, spec.format));
  LATENTKV_ASSIGN(const auto expected, round_trip(random, layout, reference_backend()));
  LATENTKV_ASSIGN(const auto found, round_trip(random, layout, backend));
  if (found == expected) return {};
  return detail::invalid("bytes differ from the reference's in format ", to_string(spec.format));
}

Status check_latent_write(Random& random, const BackendPtr& backend) {
  const CacheFormat format = kCacheFormats[random.bits() % kCacheFormats.size()];
  // A format that cannot hold a latent has no fused write to check.
  if (!latent_layout(format, 512, 0).ok() && !latent_layout(format, 512, 64).ok()) return {};
  const RowLayout layout = draw_latent_layout(random, format);
  const int rank = layout.key_dim();
  const int rope = layout.rope_dim();
  const DTypeSampler draw_type(random);
  NewLatents latents{layout, RandomArray(random, draw_type(), kTokens, 1, rank + rope),
                     RandomNormRope(random, draw_type, kTokens, rank, rope),
                     random.pick({1.0F, 1.5F}), draw_misalignment(random)};
  const Slots slots = {7, 11, 0, 4};
  LATENTKV_ASSIGN(const RandomArray exact, latents.transformed());
  LATENTKV_ASSIGN(const RandomArray expected, latents.written_by(reference_backend(), slots));
  LATENTKV_ASSIGN(const RandomArray found, latents.written_by(backend, slots));

  // A last-bit difference in the norm or RoPE can round a code or a block scale the other way, so
  // the bytes may differ. The error against the exact values barely changes, so compare that.
  constexpr double kRoundingSlack = 1.1;
  const double quantisation_error = relative_error(expected.values(), exact.values());
  return check_close(found, exact, kRoundingSlack * quantisation_error + kOperationTolerance)
      .with_context(to_string(format));
}

}  // namespace latentkv::conformance
