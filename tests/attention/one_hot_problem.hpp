// A tiny attention call with one-hot latents, so that expected outputs can be written as literals.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "latentkv/attention/plan.hpp"
#include "support/backends.hpp"

namespace latentkv::testing {

/// The latent in slot s is one-hot at column s, so column s of an output is that slot's
/// probability. Queries start as zeros, which gives all visible slots the same probability. The
/// softmax scale is 1.
struct OneHotProblem {
  static constexpr int kSlots = 16;
  /// Enough query rows to select the CPU kernel that vectorises across rows.
  static constexpr int kHeads = 6;

  OneHotProblem(std::vector<std::int32_t> query_offsets, std::vector<std::int32_t> kv_lengths,
                MaskKind mask = MaskKind::causal, int page_size = 4)
      : offsets(std::move(query_offsets)),
        lengths(std::move(kv_lengths)),
        first_slots(lengths.size()),
        latents(std::size_t{kSlots} * kSlots),
        queries(static_cast<std::size_t>(offsets.back()) * kHeads * kSlots),
        output(queries.size(), detail::kNan),
        lse(queries.size() / kSlots, detail::kNan),
        options{.cache_format = CacheFormat::f32,
                .mask = mask,
                .max_sequences = 256,
                .max_query_tokens = 768,
                .max_kv_length = 100},
        cache(must(CacheView::packed(must(RowLayout::create(shape, CacheFormat::f32)),
                                     std::as_writable_bytes(std::span(latents)), page_size))) {
    for (std::size_t slot = 0; slot < kSlots; ++slot) {
      latents[slot * kSlots + slot] = 1;
    }
    args = {.batch = {offsets, lengths, PageTableView::contiguous(first_slots)},
            .query = InputView::dense(queries.data(), DType::f32, kHeads, kSlots),
            .output = OutputView::dense(output.data(), DType::f32, kHeads, kSlots),
            .lse = OutputView::dense(lse.data(), DType::f32, kHeads, 1)};
  }

  Status attend(const BackendPtr& backend) const {
    LATENTKV_ASSIGN(const Plan plan, Plan::create(backend, shape, options));
    std::vector<std::byte> workspace(plan.workspace_bytes());
    return plan.attend(cache, args, workspace);
  }

  /// For each token, the slots that its last head attended to, one hex digit each; '?' for a NaN.
  std::vector<std::string> attended_slots(const BackendPtr& backend) const {
    must(attend(backend));
    std::vector<std::string> tokens(offsets.back());
    for (std::size_t token = 0; token < tokens.size(); ++token) {
      for (std::size_t slot = 0; slot < kSlots; ++slot) {
        const float probability = output[((token + 1) * kHeads - 1) * kSlots + slot];
        if (probability != 0) tokens[token] += probability > 0 ? "0123456789abcdef"[slot] : '?';
      }
    }
    return tokens;
  }

  /// Checks `attended_slots` on every back end, in both precisions.
  void check_attends_to(const std::vector<std::string>& expected) {
    for (const BackendPtr& backend : all_backends()) {
      for (const Precision precision : {Precision::fast, Precision::exact}) {
        INFO(backend->name() << ", " << to_string(precision));
        options.precision = precision;
        output.assign(output.size(), detail::kNan);
        lse.assign(lse.size(), detail::kNan);
        CHECK(attended_slots(backend) == expected);
        for (std::size_t token = 0; token < expected.size(); ++token) {
          CHECK(expected[token].empty() == (lse[token * kHeads] == -detail::kInfinity));
        }
      }
    }
  }

  AttentionShape shape = must(AttentionShape::absorbed(kHeads, kSlots, 0, 1.0));
  std::vector<std::int32_t> offsets;
  std::vector<std::int32_t> lengths;
  std::vector<std::int32_t> first_slots;
  std::vector<float> latents;
  std::vector<float> queries;
  std::vector<float> output;
  std::vector<float> lse;
  PlanOptions options;
  CacheView cache;
  AttentionArgs args;
};

inline bool near(double found, double expected) {
  return found - expected < 1e-6 && expected - found < 1e-6;
}

}  // namespace latentkv::testing
