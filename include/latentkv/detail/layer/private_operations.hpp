// Gives the layers access to the private calls of Backend and Plan, which document them.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "latentkv/attention/plan.hpp"

namespace latentkv::detail {

/// Queues one call's work on its stream.
struct PrivateOperations {
  const Backend& backend;
  Stream stream;

  Status check_address(std::string_view name, const void* address) const {
    return backend.check_address(name, address);
  }

  Status set_up_tokens(const TokenSetup& setup) const {
    return backend.set_up_tokens(setup, stream);
  }

  Status pad_batch(const PaddingArgs& args) const { return backend.pad_batch(args, stream); }

  Status list_slots(const SlotListArgs& args) const { return backend.list_slots(args, stream); }

  Status compress(const CompressArgs& args) const { return backend.compress(args, stream); }

  std::size_t selection_bytes(const SelectionShape& shape) const {
    return backend.selection_bytes(shape);
  }

  Status select_keys(const SelectionArgs& args, std::span<std::byte> workspace) const {
    return backend.select_keys(args, workspace, stream);
  }

  static DType query_type(const Plan& plan) { return plan.query_type(); }

  Status attend_checked(const Plan& plan, const CacheView& cache, const AttentionArgs& args,
                        std::span<std::byte> workspace) const {
    return plan.attend_checked(cache, args, workspace, stream);
  }
};

}  // namespace latentkv::detail
