// The export format, on a stored sample that another writer made from its specification.
#include <array>
#include <cstdint>
#include <vector>

#include "io/files.hpp"
#include "latentkv/attention/paged_cache.hpp"
#include "latentkv/cpu.hpp"
#include "latentkv/io/sequence_file.hpp"

namespace latentkv::testing {
namespace {

constexpr int kLength = 11;

BackendPtr backend() {
  return must(cpu_backend({.threads = 1}));
}

/// The model of the sample.
PagedCache make_cache(CacheOptions options = {.cache_format = CacheFormat::f16}) {
  const AttentionDims mla{.hidden_size = 4,
                          .num_heads = 1,
                          .kv_lora_rank = 6,
                          .qk_nope_head_dim = 2,
                          .qk_rope_head_dim = 2,
                          .v_head_dim = 2};
  AttentionFields sparse{.dims = {.hidden_size = 4,
                                  .num_heads = 1,
                                  .q_lora_rank = 2,
                                  .qk_rope_head_dim = 2,
                                  .head_dim = 4,
                                  .shared_row = true}};
  sparse.sliding_window = 4;
  sparse.compress_ratio = 2;
  sparse.compressor.overlaps = true;
  sparse.indexer = {.num_heads = 1, .head_dim = 2, .top_k = 4, .pool_size = 2};
  sparse.indexer->rope_layout = RopeLayout::interleaved;
  options.page_size = 3;
  if (options.max_tokens == 0) options.max_tokens = 64;
  const ModelArchConfig model = must(ModelArchConfig::create(
      {{must(AttentionConfig::create({.dims = mla}))}, {must(AttentionConfig::create(sparse))}}));
  return must(PagedCache::create(backend(), model, options));
}

SavedSequence sample() {
  return must(read_sequence(fixture("saved_sequence_v1.safetensors")));
}

void check_rows(const CacheView& view, const PageTableView& table, int first, int end) {
  const int key_dim = view.layout.key_dim();
  for (int row = first; row < end; ++row) {
    std::vector<float> found(key_dim + view.layout.rope_dim());
    const OutputView output =
        OutputView::dense(found.data(), DType::f32, 1, static_cast<int>(found.size()));
    must(backend()->gather_cache(view, std::array{table.slot(0, row, view.page_size)},
                                 {output, output.from(0, 0, key_dim)}));
    for (std::size_t column = 0; column < found.size(); ++column) {
      CHECK(found[column] == static_cast<float>(row) + static_cast<float>(column) / 64);
    }
  }
}

void check_sample(const SavedSequence& saved) {
  PagedCache cache = make_cache();
  const SequenceId id = must(cache.import_sequence(saved));
  CHECK(must(cache.length(id)) == kLength);
  const CacheStep step = must(cache.begin_step({&id, 1}, std::array{0}));
  const LayerArgs sparse = step.args(1);
  const CompressedCache compressed = sparse.compressed.value();
  check_rows(cache.views()[0], step.args(0).batch.page_table, 0, kLength);
  check_rows(cache.views()[1], sparse.batch.page_table, 6, kLength);
  check_rows(compressed.entries, compressed.entry_table, 0, kLength / 2);
  check_rows(sparse.index_cache.value(), compressed.entry_table, 0, kLength / 2);
  check_rows(compressed.state, compressed.state_table, 6, kLength);
  check_error(cache.truncate(id, 8), {"reach back to 9"});
}

TEST_CASE("the stored sample of version 1 opens whole, and survives a file and memory") {
  check_sample(sample());
  PagedCache cache = make_cache();
  const SavedSequence exported = must(cache.export_sequence(must(cache.import_sequence(sample()))));
  const ScratchFolder folder;
  must(write_sequence(folder.path("saved"), exported));
  check_sample(must(read_sequence(folder.path("saved"))));
  check_sample(must(decode_sequence(must(encode_sequence(exported)))));
}

TEST_CASE("rows of another format, order or scale are refused, and nothing changes") {
  const auto check_refused = [](const CacheOptions& options, const SavedSequence& saved,
                                std::initializer_list<std::string_view> words) {
    PagedCache cache = make_cache(options);
    check_error(cache.import_sequence(saved), words);
    CHECK(cache.stats().num_sequences == 0);
    CHECK(cache.stats().used_bytes == 0);
  };
  const CacheOptions f16{.cache_format = CacheFormat::f16};
  check_refused({.cache_format = CacheFormat::bf16}, sample(),
                {"0.rows", "format=f16", "format=bf16"});
  check_refused({.cache_format = CacheFormat::f16, .max_tokens = 6}, sample(), {"out of pages"});
  CacheOptions other_order = f16;
  other_order.rope_layout = RopeLayout::half_split;
  check_refused(other_order, sample(), {"rope_layout=interleaved"});

  PagedCache fp8 = make_cache({.cache_format = CacheFormat::fp8});
  check_refused({.cache_format = CacheFormat::fp8, .fp8_scale = 2},
                must(fp8.export_sequence(fp8.add_sequence())), {"fp8_scale_bits"});

  SavedSequence changed = sample();
  changed.length = 12;
  check_refused(f16, changed, {"row count", "0.rows"});
  changed = sample();
  changed.arrays.back().bytes.pop_back();
  check_refused(f16, changed, {"whole rows"});
  changed.arrays.pop_back();
  check_refused(f16, changed, {"4 arrays", "5"});
}

TEST_CASE("a cut file, a later version and another kind of file are refused") {
  const std::string bytes = read_file(fixture("saved_sequence_v1.safetensors"));
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    REQUIRE_FALSE(decode_sequence(std::as_bytes(std::span(bytes).first(size))).ok());
  }
  std::string later = bytes;
  later.replace(later.find(R"("version":"1")"), 13, R"("version":"2")");
  check_error(decode_sequence(std::as_bytes(std::span(later))), {"version is 2"});
  check_error(read_sequence(fixture("cache_rows.safetensors")), {"cache_rows", "saved sequence"});
}

TEST_CASE("every format's rows keep their bytes between page sizes") {
  constexpr int kTokens = 5000;  // More than one batch of copies.
  const AttentionShape shape = must(AttentionShape::absorbed(1, 128, 0, 1));
  std::vector<float> values(std::size_t{kTokens} * 128);
  for (std::size_t index = 0; index < values.size(); ++index) {
    values[index] = static_cast<float>(index % 61 * (index / 128 % 7));
  }
  for (const CacheFormat format : kCacheFormats) {
    CAPTURE(to_string(format));
    const auto read = [&](const PagedCache& cache, SequenceId id) {
      const BatchPages pages = must(cache.batch({&id, 1}));
      std::vector<std::int64_t> slots(kTokens);
      for (int token = 0; token < kTokens; ++token) {
        slots[token] = pages.page_table().slot(0, token, cache.views()[0].page_size);
      }
      std::vector<float> rows(slots.size() * shape.key_dim());
      must(backend()->gather_cache(
          cache.views()[0], slots,
          {OutputView::dense(rows.data(), DType::f32, 1, shape.key_dim())}));
      return rows;
    };
    PagedCache source = must(PagedCache::create(backend(), shape, 1, {format, 64, 0, kTokens}));
    PagedCache target = must(PagedCache::create(backend(), shape, 1, {format, 7, 0, kTokens}));
    const SequenceId id = source.add_sequence();
    must(backend()->write_cache(source.views()[0], must(source.append(id, kTokens)),
                                {InputView::dense(values.data(), DType::f32, 1, 128)}));
    const SequenceId moved = must(target.import_sequence(must(source.export_sequence(id))));
    CHECK((read(target, moved) == read(source, id)));
  }
}

}  // namespace
}  // namespace latentkv::testing
