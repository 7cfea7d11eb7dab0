// Backend::merge_states on a GPU: a warp for each row.
#pragma once

#include <cmath>
#include <cstdint>

#include "gpu/operations/collectives.hpp"
#include "latentkv/detail/attention/check_operations.hpp"

namespace latentkv::detail::gpu {

template <class Gpu>
struct MergeKernel {
  static constexpr int kThreads = kRowThreads;
  /// The states' views are passed as kernel arguments, which are limited to 4 KiB.
  static constexpr int kMaxStates = 48;

  OutputView output;
  OutputView lse;
  std::int64_t rows;
  int heads;
  int width;
  const float* sinks = nullptr;
  int count = 0;
  AttentionState states[kMaxStates];

  LATENTKV_DEVICE void operator()() const {
    const auto warp = Warp<Gpu>::this_warp();
    for (std::int64_t row = warp.first_row; row < rows; row += warp.row_step) {
      merge_row(warp, row / heads, static_cast<int>(row % heads));
    }
  }

 private:
  /// -infinity if the row is empty.
  LATENTKV_DEVICE float lse_of(int state, std::int64_t token, int head) const {
    const float value = load_float<Gpu>(DType::f32, states[state].lse.at(token, head), 0);
    return value == kInfinity ? -kInfinity : value;
  }

  LATENTKV_DEVICE void merge_row(const Warp<Gpu>& warp, std::int64_t token, int head) const {
    float max_lse = -kInfinity;
    for (int state = 0; state < count; ++state) {
      max_lse = max(max_lse, lse_of(state, token, head));
    }
    float total = 0;
    for (int state = 0; state < count; ++state) {
      const float own = lse_of(state, token, head);
      if (own != -kInfinity) total += std::exp(own - max_lse);
    }
    const float denominator = sinks == nullptr ? total : total + std::exp(sinks[head] - max_lse);

    for (int column = warp.rank(); column < width; column += warp.size()) {
      float sum = 0;
      for (int state = 0; state < count; ++state) {
        const float own = lse_of(state, token, head);
        if (own == -kInfinity) continue;
        const InputView& view = states[state].output;
        const float scale = std::exp(own - max_lse) / denominator;
        sum += scale * load_float<Gpu>(view.dtype, view.at(token, head), column);
      }
      store_float<Gpu>(output.dtype, output.at(token, head), column, sum);
    }

    if (lse.data == nullptr) return;
    // The result may overwrite an input LSE. The reduction waits until every lane has read those.
    const float merged = warp.max(max_lse) + std::log(total);
    if (warp.rank() == 0) store_float<Gpu>(DType::f32, lse.at(token, head), 0, merged);
  }
};

template <class Api>
Status check_accessible(const Device<Api>& device, const MergeArgs& args) {
  for (const AttentionState& state : args.states) {
    LATENTKV_TRY(device.check_accessible(
        {{"a state's output", state.output.data}, {"a state's lse", state.lse.data}}));
  }
  return device.check_accessible(
      {{"output", args.output.data}, {"lse", args.lse.data}, {"sinks", address_of(args.sinks)}});
}

/// More states than one launch takes are merged in rounds, with the output as the running state.
template <class Api>
Status merge_states(const Device<Api>& device, const MergeArgs& args, Stream stream) {
  using Kernel = MergeKernel<typename Api::Gpu>;
  LATENTKV_TRY(check_merge(args));
  if (args.tokens == 0) return {};
  if (args.states.size() > Kernel::kMaxStates && args.lse.data == nullptr) {
    return unsupported("there are ", args.states.size(),
                       " states and no lse, which a GPU needs to ", "merge more than ",
                       Kernel::kMaxStates);
  }
  LATENTKV_TRY(check_accessible(device, args));

  Kernel kernel{args.output, args.lse, std::int64_t{args.tokens} * args.heads, args.heads,
                args.width};
  // States that the result overwrites go into the first round.
  for (const bool overwritten : {true, false}) {
    for (const AttentionState& state : args.states) {
      const bool is_result =
          state.output.data == args.output.data || state.lse.data == args.lse.data;
      if (is_result != overwritten) continue;
      if (kernel.count == Kernel::kMaxStates) {
        LATENTKV_TRY(launch_warp_per_row(device, kernel, kernel.rows, stream));
        kernel.states[0] = {args.output, args.lse};
        kernel.count = 1;
      }
      kernel.states[kernel.count++] = state;
    }
  }
  kernel.sinks = address_of(args.sinks);
  return launch_warp_per_row(device, kernel, kernel.rows, stream);
}

}  // namespace latentkv::detail::gpu
