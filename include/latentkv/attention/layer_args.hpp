// The arguments of one step through an attention layer.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "latentkv/attention/problem.hpp"

namespace latentkv {

class StepSchedule;

/// What a module with compressed KV caches beside its window, in rows of `CompressedLayouts`.
/// The batch's `kv_lengths` hold for both tables.
struct CompressedCache {
  CacheView entries;
  PageTableView entry_table;  ///< Indexed by entry: position / compress_ratio.
  CacheView state;
  /// Indexed by position. It needs pages for the tokens that this step and the next one read: those
  /// of the unfinished entry and, with overlap, of the one before. Any other page of a new token
  /// may be -1, but keeping n more tokens allows a rollback by n.
  PageTableView state_table;
};

/// Lets a layer refuse the arguments of a PagedCache's step that has ended.
struct StepTicket {
  const std::int64_t* open_step =
      nullptr;  ///< In the cache, in host memory. Null: nothing to check.
  std::int64_t step = 0;
};

/// All memory is the caller's, and is in the layer's back end. Per-token arrays may be longer than
/// the batch needs. On a device, where host code cannot read `query_offsets`, the step has
/// `positions.size()` tokens. Tokens beyond the last offset are padding: give them slot -1, and
/// ignore their rows of `output`.
struct LayerArgs {
  /// The sequences, with the new tokens counted in `kv_lengths`. `query_offsets` starts at 0.
  Batch batch;
  /// The data of the mask that the layer's options name; a causal mask has only `drafts`, which are
  /// optional.
  MaskData mask;
  std::span<const std::int32_t> positions;  ///< [tokens]: RoPE positions.
  std::span<const std::int64_t> slots;      ///< [tokens]: where to cache each token; -1 is skipped.
  /// [tokens, 1, the config's `input_width()`] in f32, f16 or bf16, after the layer's input norm.
  InputView input;
  /// [tokens, 1, hidden] in f32, f16 or bf16. May be the input's memory.
  OutputView output;

  /// Optional, [sequences], for LongRoPE only: each sequence's whole prompt length. A prompt beyond
  /// the training context then takes the long factors from its first token on, as in transformers.
  std::span<const std::int32_t> prompt_lengths;

  /// For a module with its own indexer: the indexer's keys, on the same pages as the latents,
  /// or as the compressed entries.
  std::optional<CacheView> index_cache;
  /// [tokens, selection_width()]: the slots that each query sees, in order of position, then -1. A
  /// module with its own indexer writes this array, unless it is empty. A module that shares an
  /// earlier module's selection reads it.
  std::span<std::int32_t> selection;

  /// For a module with compressed KV. `batch`'s table and `slots` are then its window's.
  std::optional<CompressedCache> compressed;
  StepTicket ticket;
  /// Optional: lets the layers of a step share their schedule. Pass the same one to all of them.
  /// It needs a `ticket`: with arrays of your own, `{&counter, counter}` for a counter of their
  /// changes.
  StepSchedule* schedule = nullptr;
};

}  // namespace latentkv
