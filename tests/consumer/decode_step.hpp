// A decode step over two cached tokens with zero queries, whose output is the tokens' mean.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <latentkv/latentkv.hpp>
#include <vector>

inline latentkv::Status decode_step(const latentkv::BackendPtr& backend,
                                    const latentkv::AttentionShape& shape) {
  using namespace latentkv;
  LATENTKV_ASSIGN(const Plan plan, Plan::create(backend, shape, {}));
  LATENTKV_ASSIGN(auto cache, PagedCache::create(backend, shape, 1, {.max_tokens = 2}));
  const SequenceId sequences[] = {cache.add_sequence()};
  const int width = shape.key_dim();
  for (const float value : {1.0F, 4.0F}) {
    const std::vector<float> row(width, value);
    LATENTKV_ASSIGN(const auto slots, cache.append(sequences[0], 1));
    LATENTKV_TRY(backend->write_cache(cache.layers()[0], slots, {{row.data()}, {row.data()}}));
  }

  LATENTKV_ASSIGN(const BatchPages pages, cache.batch(sequences));
  const std::int32_t query_offsets[] = {0, 1};
  const std::vector<float> zeros(width);
  std::vector<float> output(zeros.size() * shape.num_heads());
  std::vector<std::byte> workspace(plan.workspace_bytes());
  LATENTKV_TRY(plan.attend(
      cache.layers()[0],
      {.batch = {query_offsets, pages.kv_lengths, pages.view()},
       .query = {zeros.data()},
       .query_rope = {zeros.data()},
       .output = OutputView::dense(output.data(), DType::f32, shape.num_heads(), width)},
      workspace));
  if (std::ranges::all_of(output, [](float value) { return std::abs(value - 2.5F) < 1e-6F; }))
    return {};
  return {StatusCode::invalid_argument, "the output is not the mean of the values"};
}

inline int exit_code(const latentkv::Status& status) {
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.message().c_str());
  return status.ok() ? 0 : 1;
}
