// The definition of a TokenMetadataArgs's results, one token at a time, for the host and for GPUs.
#pragma once

#include <cstdint>

#include "latentkv/detail/attention/drafts.hpp"
#include "latentkv/detail/attention/layer_operations.hpp"
#include "latentkv/detail/core/host_device.hpp"

namespace latentkv::detail {

/// A query token's sequence and causal length.
struct TokenLocation {
  int sequence = -1;  ///< -1 for padding: a token that is in no sequence.
  int visible = 0;    ///< Keys visible under the causal mask; 0 in a batch without lengths.
};

/// Never reads out of bounds, even if the batch's offsets are invalid.
constexpr TokenLocation locate_token(const Batch& batch, int token) {
  const std::int32_t* const offsets = batch.query_offsets.data();
  const int sequences = static_cast<int>(batch.query_offsets.size()) - 1;
  // Finds the first sequence that ends after the token.
  int low = 0;
  for (int high = sequences; low < high;) {
    const int middle = low + (high - low) / 2;
    if (offsets[middle + 1] > token) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  if (low >= sequences || offsets[low] > token) return {};
  const int later_queries = offsets[low + 1] - 1 - token;
  const int length = batch.kv_lengths.empty() ? 0 : batch.kv_lengths.data()[low];
  return {low, length > later_queries ? length - later_queries : 0};
}

/// `drafts` may be null.
constexpr VisibleKeys keys_of_token(const Batch& batch, const std::uint64_t* drafts, int token,
                                    TokenLocation place) {
  if (drafts == nullptr || place.visible == 0) return {place.visible};
  const std::int32_t* const offsets = batch.query_offsets.data() + place.sequence;
  const std::int64_t queries = std::int64_t{offsets[1]} - offsets[0];
  if (queries > kMaxDraftTokens) return {place.visible};
  const int prefix = place.visible - 1 - (token - offsets[0]);
  return prefix < 0 ? VisibleKeys{} : VisibleKeys{prefix, drafts[token] & low_bits_mask(queries)};
}

/// The token's own key and the `width` - 1 visible ones before it, and any later ones that it sees.
constexpr KeyRange sliding_window(const VisibleKeys& keys, int own_key, int width) {
  return {keys.key(keys.position_id(own_key) + 1 - width), keys.end()};
}

template <class ThreadGroup>
LATENTKV_HOST_DEVICE void set_up_token(const ThreadGroup& group, const TokenMetadataArgs& setup,
                                       int token) {
  const TokenLocation place = locate_token(setup.batch, token);
  const bool is_padding = place.sequence < 0;
  const int position = is_padding ? 0 : setup.positions.data()[token];
  const bool has_prompt = !is_padding && !setup.prompt_lengths.empty();
  const int prompt_length = has_prompt ? setup.prompt_lengths.data()[place.sequence] : 0;

  const std::int64_t row = std::int64_t{token} * 2 * setup.angles.pairs;
  const int pairs = setup.angles.pairs;
  const int tables = setup.entry_cos_sin == nullptr ? 1 : 2;
  // One loop fills both tables, so that device code has only one copy of cos and sin.
  for (int index = group.rank(); index < tables * pairs; index += group.size()) {
    const bool is_for_entry = index >= pairs;
    const int pair = is_for_entry ? index - pairs : index;
    float* const cos_sin = (is_for_entry ? setup.entry_cos_sin : setup.cos_sin) + row;
    setup.angles.fill(std::int64_t{position} - (is_for_entry ? setup.entry_offset : 0),
                      prompt_length, pair, cos_sin);
    if (is_for_entry || setup.inverse_cos_sin == nullptr) continue;
    setup.inverse_cos_sin[row + pair] = cos_sin[pair];
    setup.inverse_cos_sin[row + pairs + pair] = -cos_sin[pairs + pair];
  }
  if (group.rank() != 0) return;
  if (setup.scaling_beta != 0) {
    setup.query_scales[token] = static_cast<float>(
        position_scale(setup.scaling_beta, setup.angles.original_context, position));
  }
  if (setup.sliding_window > 0) {
    setup.windows[token] = sliding_window(keys_of_token(setup.batch, setup.drafts, token, place),
                                          place.visible - 1, setup.sliding_window);
  }
}

}  // namespace latentkv::detail
