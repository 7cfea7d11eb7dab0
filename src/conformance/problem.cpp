#include "conformance/problem.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "conformance/random.hpp"
#include "latentkv/kernels/reference.hpp"

namespace latentkv::conformance {
namespace {

using detail::ceil_div;

constexpr int kSparePages = 2;
constexpr float kOutlierFactor = 30.0F;
constexpr int kOutlierPeriod = 64;

enum RngStream : std::int64_t { pages, keys, queries, masks, sinks };

/// Returns a byte such that a row filled with it dequantises to NaN, as a code or as a scale. The
/// byte is 0xFF for most formats, which is also the fallback for a format that has none.
Result<std::byte> find_poison_byte(const RowLayout& layout) {
  const int heads = layout.num_kv_heads();
  std::vector<float> key(std::int64_t{heads} * layout.key_dim());
  std::vector<float> rope(layout.rope_dim());
  std::vector<float> value(std::int64_t{heads} * layout.stored_value_dim());
  const TokenRows<OutputView> rows{
      .key = OutputView::dense(key.data(), DType::f32, heads, layout.key_dim()),
      .rope = OutputView::dense(rope.data(), DType::f32, 1, layout.rope_dim()),
      .value = OutputView::dense(value.data(), DType::f32, heads, layout.stored_value_dim())};
  std::vector<std::byte> row(layout.row_bytes());
  LATENTKV_ASSIGN(const CacheView cache, CacheView::packed(layout, row, 1));
  const BackendPtr reference = reference_backend();
  const std::int64_t slot = 0;
  for (int candidate = 0xFF; candidate >= 0; --candidate) {
    std::fill(row.begin(), row.end(), static_cast<std::byte>(candidate));
    LATENTKV_TRY(reference->gather_cache(cache, std::span(&slot, 1), rows));
    if (std::all_of(key.begin(), key.end(), detail::is_nan)) return row.front();
  }
  return std::byte{0xFF};
}

struct ChannelScale {
  float key = 1.0F;
  float query = 1.0F;
};

/// Returns the scale of each column of the key, then of the rope part.
std::vector<ChannelScale> channel_scales(const ProblemSpec& spec) {
  std::vector<ChannelScale> scales(spec.shape.key_dim() + spec.shape.rope_dim());
  const ChannelScale balanced{kOutlierFactor, 1 / kOutlierFactor};
  for (int column = 0; column < std::ssize(scales); ++column) {
    if (spec.profile == InputProfile::large_rope && column >= spec.shape.key_dim())
      scales[column] = balanced;
    if (column % kOutlierPeriod != 1) continue;
    if (spec.profile == InputProfile::outlier_keys) scales[column] = {kOutlierFactor, 1};
    if (spec.profile == InputProfile::outlier_both)
      scales[column] = {kOutlierFactor, kOutlierFactor};
    if (spec.profile == InputProfile::outlier_balanced) scales[column] = balanced;
  }
  return scales;
}

/// Column 0 of the dominant key holds this value. Its other columns are small.
constexpr float kDominantValue = 6.0F;
constexpr float kSinkLogit = 20.0F;
/// Under the peaked profile, the last column of the sink's key holds this value.
constexpr float kPeakValue = 8.0F;

/// A key's logit margin over the tail under the peaked profile, as a fraction of the sink's.
float relative_lead(const ProblemSpec& spec, const SequenceSpec& sequence, int position) {
  constexpr float kLastKeyLag = 2.0F;
  constexpr float kLagPerKey = 0.125F;
  if (position == 0) return 1.0F;
  const float lag = kLastKeyLag + kLagPerKey * static_cast<float>(sequence.length - 1 - position);
  return std::max(1.0F - lag / spec.sink_lead, 0.0F);
}

/// Draws one token: [kv_heads, key_dim], [rope_dim] and [kv_heads, value_dim], one after another.
void draw_token(const ProblemSpec& spec, const RowLayout& layout,
                std::span<const ChannelScale> channels, const SequenceSpec& sequence, int position,
                float* values) {
  Random random =
      Random::at({static_cast<std::int64_t>(spec.seed), RngStream::keys, sequence.id, position});
  const bool dominant = spec.profile == InputProfile::dominant_key && position == 0;
  const bool is_peaked = spec.profile == InputProfile::peaked;
  const float peak = kPeakValue * relative_lead(spec, sequence, position);
  const bool is_small = dominant || (is_peaked && position == 0);
  float norm = is_small ? 0.1F : 1.0F;
  if (spec.profile == InputProfile::spread_norms) norm = std::pow(0.01F, random.uniform());
  for (int head = 0; head < layout.num_kv_heads(); ++head) {
    for (int column = 0; column < layout.key_dim(); ++column) {
      float value = random.normal() * norm * channels[column].key;
      if (dominant && column == 0) value = kDominantValue;
      if (spec.profile == InputProfile::sink_key && column == 0)
        value = position == 0 ? 1.0F : 0.0F;
      *values++ = value;
    }
    if (is_peaked && layout.rope_dim() == 0) values[-1] = peak;
  }
  for (int column = 0; column < layout.rope_dim(); ++column) {
    *values++ = random.normal() * norm * channels[layout.key_dim() + column].key;
  }
  if (is_peaked) values[-1] = peak;
  for (int column = 0; column < layout.num_kv_heads() * layout.stored_value_dim(); ++column) {
    *values++ = random.normal() * norm;
  }
}

}  // namespace

float rounded(float value, DType type) {
  std::uint32_t code = 0;
  store_element(type, &code, 0, value);
  return load_element(type, &code, 0);
}

std::string ProblemSpec::text() const {
  std::string text = detail::concat(
      "heads ", shape.num_heads(), "/", shape.num_kv_heads(), ", widths ", shape.key_dim(), "+",
      shape.rope_dim(), "/", shape.value_dim(), ", ", to_string(format), ", ", to_string(mask),
      ", ", to_string(precision), batch_invariant ? ", invariant" : "", ", page size ", page_size,
      ", profile ", static_cast<int>(profile), ", seed ", seed, ", queries/keys");
  for (const SequenceSpec& sequence : sequences) {
    text += detail::concat(" ", sequence.queries, "/", sequence.length);
  }
  if (drafts) text += ", drafts";
  if (extra) {
    text += detail::concat(", extra ", extra->width, " in ", to_string(extra->format),
                           " at page size ", extra->page_size);
  }
  return text;
}

Problem::Problem(const ProblemSpec& spec, const RowLayout& layout)
    : spec_(spec), cache_{layout}, query_offsets_{0} {
  for (const SequenceSpec& sequence : spec.sequences) {
    query_offsets_.push_back(query_offsets_.back() + sequence.queries);
    lengths_.push_back(sequence.length);
  }
}

Result<std::unique_ptr<Problem>> Problem::create(const ProblemSpec& spec) {
  LATENTKV_ASSIGN(const RowLayout layout, RowLayout::create(spec.shape, spec.format));
  std::unique_ptr<Problem> problem(new Problem(spec, layout));
  problem->assign_pages();
  LATENTKV_TRY(problem->allocate_cache());
  LATENTKV_TRY(problem->fill_cache());
  problem->fill_queries();
  problem->fill_mask();
  if (spec.extra) LATENTKV_TRY(problem->add_extra_cache());
  return problem;
}

Status Problem::add_extra_cache() {
  ProblemSpec other = spec_;
  other.format = spec_.extra->format;
  other.sparse_width = spec_.extra->width;
  other.page_size = spec_.extra->page_size;
  other.seed = ~spec_.seed;
  other.extra.reset();
  LATENTKV_ASSIGN(extra_, create(other));
  return {};
}

double Problem::memory_needed(const ProblemSpec& spec) {
  const AttentionShape& shape = spec.shape;
  const Result<RowLayout> layout = RowLayout::create(shape, spec.format);
  const double key_bytes = layout.ok() ? static_cast<double>(layout->row_bytes()) : 0;
  const double query_bytes =
      4.0 * shape.num_heads() * (shape.key_dim() + shape.rope_dim() + 2 * shape.value_dim());
  double bytes = 0;
  for (const SequenceSpec& sequence : spec.sequences) {
    bytes += (sequence.length + spec.page_size) * key_bytes +
             sequence.queries * (query_bytes + 4.0 * spec.sparse_width);
  }
  return spec.extra ? 2 * bytes : bytes;
}

void Problem::assign_pages() {
  const int page_size = spec_.page_size;
  page_offsets_ = {0};
  for (const int length : lengths_) {
    pages_per_row_ = std::max(pages_per_row_, ceil_div(length, page_size));
    page_offsets_.push_back(page_offsets_.back() + ceil_div(length, page_size));
  }
  cache_.num_pages = page_offsets_.back() + kSparePages;
  if (spec_.table == PageTableView::Kind::contiguous) {
    for (std::int32_t& offset : page_offsets_) {
      offset = offset * page_size + 1;  // Not on a page boundary.
    }
    return;
  }
  std::vector<std::int32_t> order(cache_.num_pages);
  std::iota(order.begin(), order.end(), 0);
  Random::at({static_cast<std::int64_t>(spec_.seed), RngStream::pages, cache_.num_pages})
      .shuffle(order);
  if (spec_.table != PageTableView::Kind::padded) {
    pages_ = order;
    return;
  }
  pages_.assign(lengths_.size() * pages_per_row_, -1);
  for (std::size_t sequence = 0; sequence < lengths_.size(); ++sequence) {
    std::copy(order.begin() + page_offsets_[sequence], order.begin() + page_offsets_[sequence + 1],
              pages_.begin() + static_cast<std::ptrdiff_t>(sequence * pages_per_row_));
  }
}

PageTableView Problem::page_table() const {
  if (spec_.table == PageTableView::Kind::padded)
    return PageTableView::padded(pages_, pages_per_row_);
  if (spec_.table == PageTableView::Kind::contiguous)
    return PageTableView::contiguous(page_offsets_);
  if (spec_.table == PageTableView::Kind::indirect) {
    return PageTableView::indirect(pages_, std::span(page_offsets_).first(lengths_.size()));
  }
  return PageTableView::compressed(pages_, page_offsets_);
}

Status Problem::allocate_cache() {
  const RowLayout layout = cache_.layout;
  const int page_size = spec_.page_size;
  const std::int64_t slots = cache_.num_pages * page_size;
  const int heads = layout.num_kv_heads();
  const int gap = spec_.memory_layout == MemoryLayout::head_major ? 3 : 0;
  const std::int64_t bytes = slots * (layout.row_bytes() + std::int64_t{gap} * (2 * heads + 1));
  LATENTKV_ASSIGN(const std::byte poison, find_poison_byte(layout));
  cache_memory_.assign(bytes + detail::kCacheLineBytes, poison);
  std::byte* next = detail::Arena(cache_memory_).take<std::byte>(0);

  if (spec_.memory_layout == MemoryLayout::packed) {
    LATENTKV_ASSIGN(cache_, CacheView::packed(layout, std::span(next, bytes), page_size));
  } else {
    const auto take = [&](int part_heads, std::int64_t part_bytes) {
      const std::int64_t size = slots * part_heads * (part_bytes + gap);
      return std::span(std::exchange(next, next + size), size);
    };
    const int key_bytes = layout.key_bytes() + layout.scale_bytes();
    const std::span key = take(heads, key_bytes);
    const std::span rope = take(1, layout.rope_bytes());
    const std::span value = take(heads, layout.value_bytes());
    const std::int64_t pages = cache_.num_pages;
    LATENTKV_ASSIGN(cache_, CacheView::planar(layout, key, rope, value, page_size));
    const auto head_major = [&](std::span<std::byte> memory, int part_heads,
                                std::int64_t part_bytes) {
      const std::int64_t token = part_bytes + gap;
      return CachePlane{memory.data(), part_heads * token * page_size, token, token * page_size};
    };
    if (spec_.memory_layout == MemoryLayout::head_major) {
      cache_.num_pages = pages;
      cache_.key = head_major(key, heads, key_bytes);
      cache_.scales = head_major(key.subspan(layout.key_bytes()), 1, key_bytes);
      cache_.rope = head_major(rope, 1, layout.rope_bytes());
      cache_.value = head_major(value, heads, layout.value_bytes());
    }
  }
  cache_.fp8_scale = 0.7F;
  cache_.fp8_value_scale = 0.05F;
  return {};
}

Status Problem::fill_cache() {
  const RowLayout& layout = cache_.layout;
  const int keys = layout.num_kv_heads() * layout.key_dim();
  std::vector<float> token(keys + layout.rope_dim() +
                           layout.num_kv_heads() * layout.stored_value_dim());
  const TokenRows<InputView> rows{
      .key = {token.data(), DType::f32, 0, layout.key_dim()},
      .rope = {token.data() + keys, DType::f32, 0, 0},
      .value = {token.data() + keys + layout.rope_dim(), DType::f32, 0, layout.stored_value_dim()}};
  const std::vector<ChannelScale> channels = channel_scales(spec_);
  const BackendPtr reference = reference_backend();
  for (int sequence = 0; sequence < std::ssize(lengths_); ++sequence) {
    for (int position = 0; position < lengths_[sequence]; ++position) {
      draw_token(spec_, layout, channels, spec_.sequences[sequence], position, token.data());
      const std::int64_t slot = page_table().slot(sequence, position, spec_.page_size);
      LATENTKV_TRY(reference->write_cache(cache_, std::span(&slot, 1), rows));
    }
  }
  return {};
}

void Problem::fill_queries() {
  const AttentionShape& shape = spec_.shape;
  const std::vector<ChannelScale> channels = channel_scales(spec_);
  double variance = 0;
  for (const ChannelScale channel : channels) {
    variance += std::pow(channel.key * channel.query, 2);
  }
  const auto query_stddev =
      static_cast<float>(spec_.logit_stddev / shape.softmax_scale() / std::sqrt(variance));
  const std::int64_t row_stride = std::ssize(channels) + spec_.row_gap;
  queries_.assign(row_stride * tokens() * shape.num_heads() * dtype_bytes(spec_.query_type),
                  std::byte{0xFF});

  std::int64_t row = 0;
  for (const SequenceSpec& sequence : spec_.sequences) {
    for (int position = sequence.length - sequence.queries; position < sequence.length;
         ++position) {
      Random random = Random::at(
          {static_cast<std::int64_t>(spec_.seed), RngStream::queries, sequence.id, position});
      for (int head = 0; head < shape.num_heads(); ++head, ++row) {
        for (int column = 0; column < std::ssize(channels); ++column) {
          float value = random.normal() * query_stddev * channels[column].query;
          if (spec_.profile == InputProfile::dominant_key && column == 0) {
            // Gives key 0 a logit of six standard deviations.
            value = spec_.logit_stddev / static_cast<float>(shape.softmax_scale());
          }
          if (spec_.profile == InputProfile::sink_key && column == 0) {
            value = kSinkLogit / static_cast<float>(shape.softmax_scale());
          }
          if (spec_.profile == InputProfile::peaked && column + 1 == std::ssize(channels)) {
            value = spec_.sink_lead / kPeakValue / static_cast<float>(shape.softmax_scale());
          }
          store_element(spec_.query_type, queries_.data(), row * row_stride + column,
                        rounded(value, spec_.query_rounding));
        }
      }
    }
  }
  Random random = Random::at({static_cast<std::int64_t>(spec_.seed), RngStream::sinks});
  for (int head = 0; spec_.sinks && head < shape.num_heads(); ++head) {
    sinks_.push_back((random.normal() + 1) * spec_.logit_stddev);
  }
}

void Problem::fill_mask() {
  sparse_slots_.reserve(std::int64_t{tokens()} * spec_.sparse_width);
  for (int index = 0; index < std::ssize(lengths_); ++index) {
    const SequenceSpec& sequence = spec_.sequences[index];
    for (int position = sequence.length - sequence.queries; position < sequence.length;
         ++position) {
      Random random = Random::at(
          {static_cast<std::int64_t>(spec_.seed), RngStream::masks, sequence.id, position});
      // Most ranges are windows that end at the query. Some are empty, and some reach past an end
      // of the sequence.
      if (spec_.mask == MaskKind::ranges) {
        const KeyRange window{position - random.between(0, std::max(position, 0)), position + 1};
        ranges_.push_back(random.pick<KeyRange>(
            {window, window, window, window, {position, position}, {-5, position + 1}}));
        if (!spec_.batch_invariant && random.one_in(8)) ranges_.back().end = kMaxKvLength;
      }
      if (spec_.mask == MaskKind::tree || spec_.drafts) tree_.push_back(random.bits());
      const int skip_one_in = random.pick({1, 2, 10, 1000, 1000});
      for (int entry = 0; spec_.mask == MaskKind::sparse && entry < spec_.sparse_width; ++entry) {
        const bool skip = position < 0 || (spec_.sparse_gaps && random.one_in(skip_one_in));
        const std::int64_t slot =
            skip ? -1 : page_table().slot(index, random.between(0, position), spec_.page_size);
        sparse_slots_.push_back(static_cast<std::int32_t>(slot));
      }
      if (!spec_.sparse_lengths) continue;
      const int width = spec_.sparse_width;
      sparse_lengths_.push_back(
          random.pick({0, width, random.between(0, width), random.between(0, width)}));
      // A kernel that ignored the length would meet a slot beyond the cache, or a wrong key.
      std::fill(sparse_slots_.end() - (width - sparse_lengths_.back()), sparse_slots_.end(),
                static_cast<std::int32_t>(cache_.num_slots() - random.between(0, 1)));
    }
  }
}

PlanOptions Problem::plan_options(int workers) const {
  const int max_length = std::accumulate(lengths_.begin(), lengths_.end(), 1, std::ranges::max);
  const int extra_width = extra_ ? spec_.extra->width : 0;
  return {.cache_format = spec_.format,
          .mask = spec_.mask,
          .precision = spec_.precision,
          .batch_invariant = spec_.batch_invariant,
          .max_sequences = std::max(static_cast<int>(lengths_.size()), 1),
          .max_query_tokens = std::max(tokens(), 1),
          .max_kv_length =
              spec_.mask == MaskKind::sparse ? spec_.sparse_width + extra_width : max_length,
          .max_workers = workers,
          .extra_cache_format = extra_ ? std::optional(spec_.extra->format) : std::nullopt};
}

AttentionArgs Problem::prepare(DType output_type) {
  const AttentionShape& shape = spec_.shape;
  const int heads = shape.num_heads();
  const int output_stride = shape.value_dim() + spec_.row_gap;
  output_type_ = output_type;
  output_.assign(std::int64_t{tokens()} * heads * output_stride * dtype_bytes(output_type),
                 std::byte{0xFF});
  lse_.assign(std::int64_t{tokens()} * heads, detail::kNan);
  const InputView query = InputView::dense(queries_.data(), spec_.query_type, heads,
                                           shape.key_dim() + shape.rope_dim() + spec_.row_gap);
  std::optional<ExtraKeys> extra;
  if (extra_) {
    extra = {extra_->cache_, extra_->sparse_slots_, spec_.extra->width, extra_->sparse_lengths_};
  }
  return {.batch = {query_offsets_, lengths_, page_table()},
          .mask = {ranges_, tree_, sparse_slots_, spec_.sparse_width, sparse_lengths_, tree_},
          .query = query,
          .query_rope = query.from(0, 0, shape.key_dim()),
          .output = OutputView::dense(output_.data(), output_type, heads, output_stride),
          .lse = OutputView::dense(lse_.data(), DType::f32, heads, 1),
          .sinks = sinks_,
          .extra = extra};
}

Result<PreparedCall> Problem::place(const BackendPtr& backend, DType output_type) {
  AttentionArgs args = prepare(output_type);
  // A GPU back end cannot see from the host that no sequence has queries, and would refuse the
  // empty arrays.
  if (backend->is_device() && tokens() == 0) args.batch = {};
  DeviceMirror mirror(backend);
  const auto add_inputs = [&](const auto&... arrays) {
    return add_all(mirror, std::span(arrays)...);
  };
  LATENTKV_TRY(add_inputs(cache_memory_, query_offsets_, lengths_, pages_, page_offsets_, ranges_,
                          tree_, sparse_slots_, sparse_lengths_, sinks_, queries_));
  if (extra_) {
    LATENTKV_TRY(add_inputs(extra_->cache_memory_, extra_->sparse_slots_, extra_->sparse_lengths_));
  }
  LATENTKV_TRY(add_all(mirror, std::span(output_), std::span(lse_)));
  return PreparedCall{mirror, mirror(cache_), mirror(args), args};
}

void Problem::truncate(std::span<const int> lengths) {
  std::copy(lengths.begin(), lengths.end(), lengths_.begin());
}

Result<Outcome> Problem::outcome() const {
  const int width = spec_.shape.value_dim();
  const int stride = width + spec_.row_gap;
  Outcome outcome{.lse = lse_};
  outcome.output.reserve(lse_.size() * width);
  for (std::int64_t row = 0; row < std::ssize(lse_); ++row) {
    for (int column = 0; column < stride; ++column) {
      const float value = load_element(output_type_, output_.data(), row * stride + column);
      if (column < width) outcome.output.push_back(value);
      if (column >= width && !std::isnan(value)) {
        return detail::invalid("the kernel wrote beyond the end of output row ", row);
      }
    }
  }
  return outcome;
}

Result<Outcome> Problem::run(const BackendPtr& backend, int workers, DType output_type) {
  LATENTKV_ASSIGN(const Plan plan, Plan::create(backend, spec_.shape, plan_options(workers)));
  std::vector<std::byte> memory(plan.workspace_bytes() + 1, std::byte{0xFF});
  const std::span workspace = std::span(memory).subspan(1);  // Misaligned, with no spare bytes.
  LATENTKV_ASSIGN(PreparedCall call, place(backend, output_type));
  if (workers == 0 || backend->is_device()) {
    LATENTKV_TRY(call.mirror.add(std::span<const std::byte>(workspace)));
    LATENTKV_TRY(plan.attend(call.cache, call.args, call.mirror(workspace)));
    LATENTKV_TRY(call.mirror.fetch());
    return outcome();
  }

  std::vector<int> order(workers);
  std::iota(order.begin(), order.end(), 0);
  Random random(spec_.seed);
  for (int phase = 0; phase < plan.num_phases(); ++phase) {
    random.shuffle(order);
    for (const int worker : order) {
      LATENTKV_TRY(plan.run_phase(phase, worker, workers, call.cache, call.args, workspace));
    }
  }
  return outcome();
}

}  // namespace latentkv::conformance
