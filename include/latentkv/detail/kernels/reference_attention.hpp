// The definition of attention: plain loops in double precision over the stored values.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <string_view>

#include "latentkv/detail/kernels/host_backend.hpp"
#include "latentkv/detail/kernels/host_kernel.hpp"
#include "latentkv/detail/kernels/merge_scales.hpp"

namespace latentkv::detail {

/// The slot of the key at position `key`, or -1 if query `token` does not see it. The mask is not
/// sparse.
inline std::int64_t visible_slot(MaskKind mask, const AttentionArgs& args, int page_size,
                                 int sequence, int token, int key) {
  const Batch& batch = args.batch;
  const int query = token - batch.query_offsets[sequence];
  const int queries = batch.query_offsets[sequence + 1] - batch.query_offsets[sequence];
  const int prefix = batch.kv_lengths[sequence] - queries;
  bool visible = true;
  if (mask == MaskKind::causal) visible = key <= prefix + query;
  if (mask == MaskKind::ranges) {
    visible = key >= args.mask.ranges[token].begin && key < args.mask.ranges[token].end;
  }
  if (mask == MaskKind::tree) {
    visible = key < prefix || ((args.mask.tree[token] >> (key - prefix)) & 1U) != 0;
  }
  if (key >= prefix && has_drafts(mask, args.mask, batch, sequence)) {
    const bool is_in_range = visible || mask == MaskKind::causal;
    visible = is_in_range && ((args.mask.drafts[token] >> (key - prefix)) & 1U) != 0;
  }
  return visible ? batch.page_table.slot(sequence, key, page_size) : -1;
}

class ReferenceKernel final : public HostKernel {
 public:
  using HostKernel::HostKernel;

  std::string_view name() const override { return "reference"; }
  int num_phases() const override { return 2; }

 private:
  /// The online-softmax state of one token's query heads that share a KV head.
  struct Scratch {
    float* key;       ///< [key_dim + rope_dim]
    float* value;     ///< [value_dim]
    float* queries;   ///< [group, key_dim + rope_dim]
    double* row_max;  ///< [group]: the maximum logit so far.
    double* row_sum;  ///< [group]: the sum of exp(logit - row_max).
    double* acc;      ///< [group, value_dim]: the sum of exp(logit - row_max) * value.
  };

  std::int64_t key_width() const { return shape().key_dim() + shape().rope_dim(); }

  /// Allocates the scratch of workers 0 to `worker`, and returns that of `worker`.
  Scratch take_scratch(Arena& arena, int worker) const {
    const std::int64_t group = shape().group_size();
    Scratch scratch{};
    for (int earlier = 0; earlier <= worker; ++earlier) {
      scratch = {arena.take<float>(key_width()),
                 arena.take<float>(shape().value_dim()),
                 arena.take<float>(group * key_width()),
                 arena.take<double>(group),
                 arena.take<double>(group),
                 arena.take<double>(group * shape().value_dim())};
    }
    return scratch;
  }

  void reserve(Arena& arena) const override { take_scratch(arena, options().max_workers - 1); }
  void schedule(const AttentionArgs& /*args*/, Arena /*arena*/, int /*workers*/) const override {}
  int busy_workers(Arena /*arena*/, int /*phase*/, int workers) const override { return workers; }

  void compute(const AttentionCall& call, Arena arena, int /*phase*/, int worker,
               int workers) const override {
    const Scratch scratch = take_scratch(arena, worker);
    const Batch& batch = call.args.batch;
    std::int64_t work_item = 0;
    for (int sequence = 0; sequence < batch.num_sequences(); ++sequence) {
      for (int token = batch.query_offsets[sequence]; token < batch.query_offsets[sequence + 1];
           ++token) {
        for (int kv_head = 0; kv_head < shape().num_kv_heads(); ++kv_head) {
          if (work_item++ % workers != worker) continue;
          start(call.args, token, kv_head, scratch);
          accumulate(call, sequence, token, kv_head, scratch);
          epilogue(call.args, token, kv_head, scratch);
        }
      }
    }
  }

  void start(const AttentionArgs& args, int token, int kv_head, const Scratch& scratch) const {
    const int group = shape().group_size();
    float* query = scratch.queries;
    for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
      for (int column = 0; column < shape().key_dim(); ++column) {
        *query++ = load_element(args.query.dtype, args.query.at(token, head), column);
      }
      for (int column = 0; column < shape().rope_dim(); ++column) {
        *query++ = load_element(args.query_rope.dtype, args.query_rope.at(token, head), column);
      }
    }
    std::fill_n(scratch.row_max, group, -std::numeric_limits<double>::infinity());
    std::fill_n(scratch.row_sum, group, 0.0);
    std::fill_n(scratch.acc, group * shape().value_dim(), 0.0);
  }

  void load_key(const CacheView& cache, std::int64_t slot, int kv_head,
                const Scratch& scratch) const {
    const auto load = [&](const CachePart& part, int head, float* values) {
      if (part.width == 0) return;
      dequantise_part(part.format, part.fp8_scale, part.at(slot, cache.page_size, head), part.width,
                      DType::f32, values);
    };
    load(CachePart::key(cache), kv_head, scratch.key);
    load(CachePart::rope(cache), 0, scratch.key + shape().key_dim());
    load(CachePart::value(cache), kv_head, scratch.value);
  }

  void accumulate(const AttentionCall& call, int sequence, int token, int kv_head,
                  const Scratch& scratch) const {
    const MaskKind mask = options().mask;
    const auto add_slot = [&](const CacheView& cache, std::int64_t slot) {
      if (slot < 0) return;
      load_key(cache, slot, kv_head, scratch);
      for (int member = 0; member < shape().group_size(); ++member) {
        add_key(member, scratch);
      }
    };
    const AttentionArgs& args = call.args;
    if (mask != MaskKind::sparse) {
      for (int key = 0; key < args.batch.kv_lengths[sequence]; ++key) {
        add_slot(call.cache, visible_slot(mask, args, call.cache.page_size, sequence, token, key));
      }
      return;
    }
    for (const std::int32_t slot : SparseIndices::first(args).of(token)) {
      add_slot(call.cache, slot);
    }
    if (!args.extra) return;
    for (const std::int32_t slot : SparseIndices::extra(args).of(token)) {
      add_slot(args.extra->cache, slot);
    }
  }

  void add_key(std::int64_t member, const Scratch& scratch) const {
    const float* const query = scratch.queries + member * key_width();
    double logit = 0.0;
    for (int column = 0; column < key_width(); ++column) {
      logit += static_cast<double>(query[column]) * scratch.key[column];
    }
    logit *= shape().softmax_scale();

    const double row_max = std::max(scratch.row_max[member], logit);
    const double rescale = std::exp(scratch.row_max[member] - row_max);
    const double prob = std::exp(logit - row_max);
    scratch.row_max[member] = row_max;
    scratch.row_sum[member] = scratch.row_sum[member] * rescale + prob;
    const float* const value = shape().values_alias_keys() ? scratch.key : scratch.value;
    double* const acc = scratch.acc + member * shape().value_dim();
    for (int column = 0; column < shape().value_dim(); ++column) {
      acc[column] = acc[column] * rescale + prob * value[column];
    }
  }

  void epilogue(const AttentionArgs& args, int token, int kv_head, const Scratch& scratch) const {
    for (int member = 0; member < shape().group_size(); ++member) {
      const int head = kv_head * shape().group_size() + member;
      const double row_sum = scratch.row_sum[member];
      const double lse = scratch.row_max[member] + std::log(row_sum);
      double factor = 0.0;
      if (row_sum != 0.0) {
        factor = (args.sinks.empty() ? 1.0 : sink_rescale(lse, args.sinks[head])) / row_sum;
      }
      const double* const acc = scratch.acc + std::int64_t{member} * shape().value_dim();
      for (int column = 0; column < shape().value_dim(); ++column) {
        store_element(args.output.dtype, args.output.at(token, head), column,
                      static_cast<float>(acc[column] * factor));
      }
      if (args.lse.data != nullptr) {
        store_element(DType::f32, args.lse.at(token, head), 0, static_cast<float>(lse));
      }
    }
  }
};

}  // namespace latentkv::detail
