// How much memory a model's KV cache takes, over all its layers.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "latentkv/cache/format.hpp"
#include "latentkv/cache/index_layout.hpp"
#include "latentkv/config/model_arch_config.hpp"
#include "latentkv/core/status.hpp"
#include "latentkv/detail/core/math.hpp"

namespace latentkv {

/// The bytes that one sequence needs: a row for each token in each module, as far back as the
/// module can see, plus compressed rows and indexer keys, all in one format. Partly filled pages,
/// and the fixed state of layers without a KV cache, are not counted.
class CacheFootprint {
 public:
  /// Fails if the format does not suit some module, or a module's cache size cannot be derived.
  static Result<CacheFootprint> create(const ModelArchConfig& model, CacheFormat format) {
    CacheFootprint footprint;
    for (const AttentionConfig& module : model.attentions()) {
      LATENTKV_TRY(footprint.add_module(module, format));
    }
    return footprint;
  }

  /// The bytes that a token adds while no window is full, rounded up. Includes
  /// `indexer_bytes_per_token`.
  std::int64_t bytes_per_token() const {
    return per_token([](const Rows&) { return true; });
  }

  std::int64_t indexer_bytes_per_token() const {
    return per_token([](const Rows& rows) { return rows.is_indexer; });
  }

  /// The bytes that a token adds once every window is full.
  std::int64_t bytes_per_token_beyond_windows() const {
    return per_token([](const Rows& rows) { return rows.window == 0; });
  }

  /// The bytes for a sequence of `tokens` tokens. Empty if `tokens` is negative or the size
  /// overflows int64.
  std::optional<std::int64_t> bytes(std::int64_t tokens) const {
    if (tokens < 0) return std::nullopt;
    std::int64_t total = 0;
    for (const Rows& rows : rows_) {
      const std::int64_t kept = rows.window == 0 ? tokens : std::min(tokens, rows.window);
      const auto size = detail::checked_product({kept / rows.tokens_per_row, rows.row_bytes});
      if (!size || *size > kMaxInt64 - total) return std::nullopt;
      total += *size;
    }
    return total;
  }

  /// The longest sequence that fits in `budget_bytes`. Empty if any length fits, because every
  /// module has a window and the full windows fit.
  std::optional<std::int64_t> tokens_that_fit(std::int64_t budget_bytes) const {
    const auto fits = [&](std::int64_t tokens) {
      const std::optional<std::int64_t> size = bytes(tokens);
      return size && *size <= budget_bytes;
    };
    if (fits(kMaxInt64)) return std::nullopt;
    std::int64_t fitting = 0;
    std::int64_t too_many = kMaxInt64;
    while (too_many - fitting > 1) {
      const std::int64_t middle = fitting + (too_many - fitting) / 2;
      (fits(middle) ? fitting : too_many) = middle;
    }
    return fitting;
  }

 private:
  static constexpr std::int64_t kMaxInt64 = std::numeric_limits<std::int64_t>::max();

  struct Rows {
    std::int64_t row_bytes;
    std::int64_t tokens_per_row;
    std::int64_t window;  ///< The maximum tokens cached. 0: unlimited.
    bool is_indexer;
  };

  CacheFootprint() = default;

  Status add_module(const AttentionConfig& module, CacheFormat format) {
    const AttentionFields& fields = module.fields();
    if (!fields.unknown_cache_size.empty()) {
      return detail::unsupported("the cache size cannot be derived: ", fields.unknown_cache_size);
    }
    LATENTKV_ASSIGN(const RowLayout row, RowLayout::create(module.shape(), format));
    if (!fields.shares_cache) {
      rows_.push_back({row.row_bytes(), 1, fields.sliding_window, false});
      if (fields.compress_ratio > 0)
        rows_.push_back({row.row_bytes(), fields.compress_ratio, 0, false});
    }
    if (!fields.indexer || fields.indexer->shared) return {};

    // Compressed history has one pooled key for each pool, and nothing for single tokens.
    IndexerConfig indexer = *fields.indexer;
    int tokens_per_key = 1;
    if (fields.compress_ratio > 0) {
      tokens_per_key = std::max(indexer.pool_size, 1);
      indexer.pool_size = 0;
    }
    LATENTKV_ASSIGN(const RowLayout keys, index_layout(indexer, format));
    rows_.push_back({keys.row_bytes(), tokens_per_key, 0, true});
    return {};
  }

  template <class Predicate>
  std::int64_t per_token(const Predicate& counts) const {
    std::int64_t total = 0;
    for (const Rows& rows : rows_) {
      if (counts(rows)) total += detail::ceil_div(rows.row_bytes, rows.tokens_per_row);
    }
    return total;
  }

  std::vector<Rows> rows_;
};

}  // namespace latentkv
