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
  /// The states' views travel as the launch's arguments, of which there may be 4 KiB.
  static constexpr int kMostStates = 48;

  OutputView output;
  OutputView lse;
  std::int64_t rows;
  int heads;
  int width;
  const float* sinks = nullptr;
  int count = 0;
  AttentionState states[kMostStates];

  LATENTKV_DEVICE void operator()() const {
    const auto warp = Warp<Gpu>::here();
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
    float largest = -kInfinity;
    for (int state = 0; state < count; ++state) {
      largest = most(largest, lse_of(state, token, head));
    }
    float total = 0;
    for (int state = 0; state < count; ++state) {
      const float own = lse_of(state, token, head);
      if (own != -kInfinity) total += std::exp(own - largest);
    }
    const float denominator = sinks == nullptr ? total : total + std::exp(sinks[head] - largest);

    for (int column = warp.rank(); column < width; column += warp.size()) {
      float sum = 0;
      for (int state = 0; state < count; ++state) {
        const float own = lse_of(state, token, head);
        if (own == -kInfinity) continue;
        const InputView& view = states[state].output;
        const float weight = std::exp(own - largest) / denominator;
        sum += weight * load_float<Gpu>(view.dtype, view.at(token, head), column);
      }
      store_float<Gpu>(output.dtype, output.at(token, head), column, sum);
    }

    if (lse.data == nullptr) return;
    // The result may overwrite a state's own, so the lanes meet here once they have read those.
    const float merged = warp.max(largest) + std::log(total);
    if (warp.rank() == 0) store_float<Gpu>(DType::f32, lse.at(token, head), 0, merged);
  }
};

template <class Api>
Status check_reachable(const Device<Api>& device, const MergeArgs& args) {
  for (const AttentionState& state : args.states) {
    LATENTKV_TRY(device.check_reachable(
        {{"a state's output", state.output.data}, {"a state's lse", state.lse.data}}));
  }
  return device.check_reachable(
      {{"output", args.output.data}, {"lse", args.lse.data}, {"sinks", address_of(args.sinks)}});
}

/// More states than one launch takes are merged in rounds, through the result.
template <class Api>
Status merge_states(const Device<Api>& device, const MergeArgs& args, Stream stream) {
  using Kernel = MergeKernel<typename Api::Gpu>;
  LATENTKV_TRY(check_merge(args));
  if (args.tokens == 0) return {};
  if (args.states.size() > Kernel::kMostStates && args.lse.data == nullptr) {
    return unsupported("there are ", args.states.size(),
                       " states and no lse, which a GPU needs to ", "merge more than ",
                       Kernel::kMostStates);
  }
  LATENTKV_TRY(check_reachable(device, args));

  Kernel kernel{args.output, args.lse, std::int64_t{args.tokens} * args.heads, args.heads,
                args.width};
  // States that the result overwrites go into the first round.
  for (const bool overwritten : {true, false}) {
    for (const AttentionState& state : args.states) {
      const bool is_result =
          state.output.data == args.output.data || state.lse.data == args.lse.data;
      if (is_result != overwritten) continue;
      if (kernel.count == Kernel::kMostStates) {
        LATENTKV_TRY(launch_on_rows(device, kernel, kernel.rows, stream));
        kernel.states[0] = {args.output, args.lse};
        kernel.count = 1;
      }
      kernel.states[kernel.count++] = state;
    }
  }
  kernel.sinks = address_of(args.sinks);
  return launch_on_rows(device, kernel, kernel.rows, stream);
}

}  // namespace latentkv::detail::gpu
