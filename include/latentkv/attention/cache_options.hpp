// The options and statistics of a PagedCache.
#pragma once

#include <cstdint>
#include <optional>

#include "latentkv/cache/format.hpp"
#include "latentkv/config/rope.hpp"

namespace latentkv {

/// Give `budget_bytes`, `max_tokens` or both; the smaller cache wins.
struct CacheOptions {
  CacheFormat cache_format = CacheFormat::bf16;
  /// Tokens per page. For DeepSeek-V4 this applies to the windows; a page of compressed entries
  /// covers lcm(page_size, all compress ratios) tokens.
  int page_size = 64;
  std::int64_t budget_bytes = 0;  ///< Total over all layers. Rounded down to whole pages.
  std::int64_t max_tokens = 0;    ///< Total over all sequences. Rounded up to whole pages.
  float fp8_scale = 1.0F;         ///< Formats fp8 and fp8_fnuz: value = code * scale.

  std::optional<CacheFormat> entry_format;  ///< As `CacheFormats::entries`.
  std::optional<CacheFormat> index_format;  ///< As `CacheFormats::index_keys`.

  /// Gives sliding-window modules pages of their own, which are released once no query can see
  /// them. Always on for DeepSeek-V4. Such a cache grows by `begin_step`, and not by `append`.
  bool trim_windows = false;
  /// The pages for trimmed windows and compressor state suffice for this many sequences, and this
  /// many new tokens in a step. What they leave idle serves the prefix cache.
  int max_sequences = 16;
  int max_step_tokens = 2048;
  /// With trimmed windows, how far a sequence can be rolled back from the greatest length that it
  /// has had. Make it the size of the largest draft.
  int max_rollback = 8;

  /// The order of the rows' rotated columns, which exports record and imports compare. By default
  /// the config's, as the layers write them. Set it if your own layers write the rows.
  std::optional<RopeLayout> rope_layout;
};

/// The counts of pages leave out those of trimmed windows.
struct CacheStats {
  int num_pages = 0;
  int used_pages = 0;    ///< Held by a sequence. All others are available.
  int shared_pages = 0;  ///< Used pages that several sequences share.
  int peak_pages = 0;    ///< Only this many pages have ever been touched.
  int num_sequences = 0;
  std::int64_t num_tokens = 0;       ///< The sum of the sequences' lengths.
  std::int64_t bytes_per_token = 0;  ///< All layers, with indexer keys, without trimmed windows.
  std::int64_t capacity_bytes = 0;
  std::int64_t used_bytes = 0;

  int cached_pages = 0;  ///< Held by the prefix cache alone, until they are needed.
  int tokens_per_page = 0;
  std::int64_t window_bytes = 0;  ///< The part of `used_bytes` in trimmed windows and their state.
};

}  // namespace latentkv
