// How much memory a model's KV cache takes, over all its layers.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "latentkv/cache/compressed_layouts.hpp"
#include "latentkv/config/model_arch_config.hpp"
#include "latentkv/core/status.hpp"
#include "latentkv/detail/core/math.hpp"

namespace latentkv {

/// The bytes that one sequence needs: a row for each token in each module, as far back as the
/// module can see, plus compressed entries, compressor state and indexer keys. Partly filled pages,
/// and the fixed state of layers without a KV cache, are not counted.
class CacheFootprint {
 public:
  /// Fails if the format does not suit some module, or a module's cache size cannot be derived.
  static Result<CacheFootprint> create(const ModelArchConfig& model, CacheFormat format) {
    return of(model, {.rows = format});
  }

  /// `create`, with other formats for entries and indexer keys.
  static Result<CacheFootprint> of(const ModelArchConfig& model, const CacheFormats& formats) {
    CacheFootprint footprint;
    for (const AttentionConfig& module : model.attentions()) {
      LATENTKV_TRY(footprint.add_module(module, formats));
    }
    return footprint;
  }

  /// The bytes that a token adds while no window is full, rounded to the nearest. Includes
  /// `indexer_bytes_per_token`, but no compressor state.
  std::int64_t bytes_per_token() const {
    return per_token([](const Rows& rows) { return rows.kind != Kind::state; });
  }

  std::int64_t indexer_bytes_per_token() const {
    return per_token([](const Rows& rows) { return rows.kind == Kind::index_keys; });
  }

  /// The bytes that a token adds once every window is full.
  std::int64_t bytes_per_token_beyond_windows() const {
    return per_token([](const Rows& rows) { return rows.window == 0; });
  }

  /// The bytes of a long sequence that do not grow with it: full windows and compressor state.
  std::int64_t fixed_bytes() const {
    std::int64_t total = 0;
    for (const Rows& rows : rows_) {
      total += std::min(detail::checked_product({rows.window, rows.row_bytes}).value_or(kMaxInt64),
                        kMaxInt64 - total);
    }
    return total;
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

  enum class Kind { rows, index_keys, state };

  struct Rows {
    std::int64_t row_bytes;
    std::int64_t tokens_per_row;
    std::int64_t window;  ///< The maximum tokens cached. 0: unlimited.
    Kind kind;
  };

  CacheFootprint() = default;

  Status add_module(const AttentionConfig& module, const CacheFormats& formats) {
    const AttentionFields& fields = module.fields();
    if (!fields.unknown_cache_size.empty()) {
      return detail::unsupported("the cache size cannot be derived: ", fields.unknown_cache_size);
    }
    LATENTKV_ASSIGN(const RowLayout row, RowLayout::create(module.shape(), formats.rows));
    if (!fields.shares_cache)
      rows_.push_back({row.row_bytes(), 1, fields.sliding_window, Kind::rows});
    if (fields.compress_ratio > 0) return add_compressed(module, formats);
    if (!fields.indexer || fields.indexer->shared) return {};
    LATENTKV_ASSIGN(const RowLayout keys, index_layout(*fields.indexer, formats.of_index_keys()));
    rows_.push_back({keys.row_bytes(), 1, 0, Kind::index_keys});
    return {};
  }

  Status add_compressed(const AttentionConfig& module, const CacheFormats& formats) {
    if (module.fields().shares_cache) return {};
    LATENTKV_ASSIGN(const CompressedLayouts layouts, CompressedLayouts::create(module, formats));
    const std::int64_t ratio = module.fields().compress_ratio;
    if (layouts.entries) rows_.push_back({layouts.entries->row_bytes(), ratio, 0, Kind::rows});
    if (layouts.index_keys) {
      rows_.push_back({layouts.index_keys->row_bytes(), ratio, 0, Kind::index_keys});
    }
    const std::int64_t pooled_tokens = ratio * (module.fields().compressor.overlaps ? 2 : 1);
    if (layouts.state) rows_.push_back({layouts.state->row_bytes(), 1, pooled_tokens, Kind::state});
    return {};
  }

  template <class Predicate>
  std::int64_t per_token(const Predicate& counts) const {
    std::int64_t whole_bytes = 0;
    double fractions = 0;
    for (const Rows& rows : rows_) {
      if (!counts(rows)) continue;
      whole_bytes += rows.row_bytes / rows.tokens_per_row;
      fractions += static_cast<double>(rows.row_bytes % rows.tokens_per_row) /
                   static_cast<double>(rows.tokens_per_row);
    }
    return whole_bytes + std::llround(fractions);
  }

  std::vector<Rows> rows_;
};

}  // namespace latentkv
