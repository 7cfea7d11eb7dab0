// DeepSeek's sparse attention: a small scorer with its own key cache picks the keys a query sees.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "latentkv/layer/best_keys.hpp"
#include "latentkv/layer/layer_steps.hpp"

namespace latentkv::detail {

/// The most slots that one query can be given.
inline int selection_width(const IndexerConfig& indexer, int max_kv_length) {
  const int tail = indexer.always_select_tail ? std::max(indexer.pool_size - 1, 0) : 0;
  return std::min(indexer.top_k + tail, max_kv_length);
}

/// A *candidate* is one key, or one complete pool of keys. Its score for a query is the sum over
/// heads of weight * max(q . k, 0). The models also scale by (heads * width)^-1/2, which is left
/// out as it changes no ranking. A short-lived view of its constructor's arguments.
class Indexer {
 public:
  struct Scratch {
    Rows queries;         ///< [tokens, heads, width]
    Rows head_weights;    ///< [tokens, 1, heads]
    Rows new_rows;        ///< [tokens, 1, row]
    Rows chunk;           ///< [candidates of a chunk, keys of a candidate, row]
    Rows dots;            ///< [queries of a block, heads, candidates of a chunk]
    float* scores;        ///< [candidates of a chunk]
    std::int64_t* slots;  ///< [keys of a chunk]
    ScoredKey* best;      ///< [tokens, kept]
  };

  Indexer(const IndexerConfig& config, const IndexerTensors& weights, const PlanOptions& options)
      : config_(config),
        weights_(weights),
        capacity_(options.max_query_tokens),
        selection_width_(selection_width(config, options.max_kv_length)),
        pool_(std::max(config.pool_size, 1)),
        kept_(std::min(config.top_k, options.max_kv_length) / pool_),
        chunk_(ceil_div(kChunkKeys, pool_)) {}

  Scratch carve(Arena& arena, int tokens) const {
    // A cached row is a key, followed where there are pools by the logits of its share in one.
    const int row = config_.head_dim * (config_.pool_size > 0 ? 2 : 1);
    return {take_rows(arena, capacity_, tokens, config_.num_heads, config_.head_dim),
            take_rows(arena, capacity_, tokens, 1, config_.num_heads),
            take_rows(arena, capacity_, tokens, 1, row),
            take_rows(arena, chunk_, chunk_, pool_, row),
            take_rows(arena, kBlockQueries, kBlockQueries, config_.num_heads, chunk_),
            arena.take<float>(chunk_),
            arena.take<std::int64_t>(std::int64_t{chunk_} * pool_),
            arena.take<ScoredKey>(std::int64_t{capacity_} * kept_)};
  }

  /// Caches the new tokens' keys and writes `selection` [tokens, selection_width]. `args` has been
  /// checked. `query_latent` is the normed one.
  Status select(const Projector& projector, const LayerArgs& args, InputView input,
                InputView query_latent, const Rows& cos_sin, const Scratch& scratch,
                std::span<std::int32_t> selection) const {
    LATENTKV_TRY(cache_keys(projector, args, input, cos_sin, scratch));
    LATENTKV_TRY(projector.project(weights_.query, query_latent, scratch.queries));
    LATENTKV_TRY(projector.project(weights_.head_weights, input, scratch.head_weights));
    turn(scratch.queries, cos_sin);

    const Batch& batch = args.batch;
    for (int index = 0; index < batch.num_sequences(); ++index) {
      const Sequence sequence{*args.index_cache, batch.page_table.from(index),
                              batch.query_offsets[index], batch.query_offsets[index + 1],
                              batch.kv_lengths[index]};
      if (sequence.first_token == sequence.end_token) continue;
      LATENTKV_TRY(rank_candidates(projector, sequence, scratch));
      for (int token = sequence.first_token; token < sequence.end_token; ++token) {
        write_selection(
            sequence, token, scratch,
            selection.subspan(std::int64_t{token} * selection_width_, selection_width_));
      }
    }
    return {};
  }

 private:
  static constexpr int kChunkKeys = 256;
  static constexpr int kBlockQueries = 8;

  struct Sequence {
    const CacheView& cache;
    PageTableView table;
    int first_token;
    int end_token;
    int length;

    int visible_keys(int token) const { return std::max(length - (end_token - 1 - token), 0); }
    std::int64_t slot(int position) const { return table.slot(0, position, cache.page_size); }
  };

  void turn(const Rows& rows, const Rows& cos_sin) const {
    const int first = config_.rope_last ? config_.head_dim - cos_sin.width : 0;
    rotate(rows.columns(first, cos_sin.width), cos_sin, config_.rope_layout);
  }

  Status cache_keys(const Projector& projector, const LayerArgs& args, InputView input,
                    const Rows& cos_sin, const Scratch& scratch) const {
    const int width = config_.head_dim;
    const Rows keys = scratch.new_rows.columns(0, width);
    LATENTKV_TRY(projector.project(weights_.key, input, keys));
    if (config_.key_norm == IndexerNorm::layer_norm) {
      layer_norm(keys, weights_.key_norm_weight, weights_.key_norm_bias, config_.key_norm_eps);
    } else {
      rms_norm(keys, weights_.key_norm_weight, config_.key_norm_eps, 1, keys);
    }
    turn(keys, cos_sin);
    if (config_.pool_size > 0) {
      LATENTKV_TRY(
          projector.multiply({.weights = WeightView::dense(weights_.pool_gate.data(), DType::f32,
                                                           width, weights_.key.inputs()),
                              .input = input,
                              .output = scratch.new_rows.columns(width, width).output(),
                              .tokens = keys.tokens}));
    }
    return projector.backend.write_cache(*args.index_cache, args.slots.first(keys.tokens),
                                         {.key = scratch.new_rows.input()}, projector.stream);
  }

  /// A query with no more candidates than it keeps needs no scores.
  bool must_choose(const Sequence& sequence, int token) const {
    return sequence.visible_keys(token) / pool_ > kept_;
  }

  BestKeys best_of(int token, const Scratch& scratch) const {
    return BestKeys({scratch.best + std::int64_t{token} * kept_, static_cast<std::size_t>(kept_)});
  }

  Status rank_candidates(const Projector& projector, const Sequence& sequence,
                         const Scratch& scratch) const {
    int token = sequence.first_token;
    while (token < sequence.end_token && !must_choose(sequence, token)) {
      ++token;
    }
    if (token == sequence.end_token) return {};
    for (int first = 0; first < sequence.length / pool_; first += chunk_) {
      while (sequence.visible_keys(token) / pool_ <= first) {
        ++token;
      }
      LATENTKV_TRY(gather_chunk(projector, sequence, first, scratch));
      for (int block = token; block < sequence.end_token; block += kBlockQueries) {
        LATENTKV_TRY(score_block(projector, sequence, block, first, scratch));
      }
    }
    return {};
  }

  /// A chunk is always whole, padded with zeros, so that a score's bits do not depend on the
  /// length.
  Status gather_chunk(const Projector& projector, const Sequence& sequence, int first_candidate,
                      const Scratch& scratch) const {
    const int keys = chunk_ * pool_;
    const int first_key = first_candidate * pool_;
    for (int key = 0; key < keys; ++key) {
      scratch.slots[key] = key < sequence.length - first_key ? sequence.slot(first_key + key) : -1;
    }
    const Rows rows = Rows::dense(scratch.chunk.data, keys, 1, scratch.chunk.width);
    LATENTKV_TRY(projector.backend.gather_cache(sequence.cache,
                                                {scratch.slots, static_cast<std::size_t>(keys)},
                                                {.key = rows.output()}, projector.stream));
    if (config_.pool_size == 0) return {};
    const int width = config_.head_dim;
    Rows pools = scratch.chunk;
    pools.tokens = std::min(chunk_, sequence.length / pool_ - first_candidate);
    pool_keys(pools.columns(0, width), pools.columns(width, width), weights_.pool_bias);
    return {};
  }

  /// The chunk's candidates are the weights of a product whose inputs are the queries' heads.
  Status score_block(const Projector& projector, const Sequence& sequence, int first_token,
                     int first_candidate, const Scratch& scratch) const {
    const int tokens = std::min(kBlockQueries, sequence.end_token - first_token);
    const int width = config_.head_dim;
    LATENTKV_TRY(projector.multiply(
        {.weights = {scratch.chunk.data, DType::f32, scratch.chunk.token_stride, chunk_, width},
         .input = InputView::dense(scratch.queries.at(first_token), DType::f32, 1, width),
         .output = OutputView::dense(scratch.dots.data, DType::f32, 1, chunk_),
         .tokens = tokens * config_.num_heads}));
    for (int token = first_token; token < first_token + tokens; ++token) {
      sum_rectified(scratch.dots, token - first_token, scratch.head_weights.at(token),
                    scratch.scores);
      const std::size_t visible =
          std::min(chunk_, sequence.visible_keys(token) / pool_ - first_candidate);
      best_of(token, scratch).offer(first_candidate, {scratch.scores, visible});
    }
    return {};
  }

  void write_selection(const Sequence& sequence, int token, const Scratch& scratch,
                       std::span<std::int32_t> selection) const {
    auto next = selection.begin();
    const auto add_positions = [&](int begin, int end) {
      for (int position = begin; position < end; ++position) {
        *next++ = static_cast<std::int32_t>(sequence.slot(position));
      }
    };
    const int visible = sequence.visible_keys(token);
    const int pooled = visible - visible % pool_;
    if (must_choose(sequence, token)) {
      const BestKeys best = best_of(token, scratch);
      for (const ScoredKey candidate : best.finish()) {
        add_positions(candidate.index * pool_, (candidate.index + 1) * pool_);
      }
    } else {
      add_positions(0, pooled);
    }
    if (config_.always_select_tail) add_positions(pooled, visible);
    std::fill(next, selection.end(), -1);
  }

  const IndexerConfig& config_;
  const IndexerTensors& weights_;
  int capacity_;  ///< In query tokens.
  int selection_width_;
  int pool_;   ///< Keys of one candidate.
  int kept_;   ///< Candidates that a query selects.
  int chunk_;  ///< Candidates that are scored at once.
};

}  // namespace latentkv::detail
