// All of the example's communication. MPI's default handler ends the job on an error, so no call
// here returns one.
#pragma once

#include <mpi.h>

#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

namespace distributed {

/// The payload that one rank has handed to MPI.
struct Traffic {
  std::int64_t all_reduce_bytes = 0;  ///< The size of the reduced arrays.
  std::int64_t all_to_all_bytes = 0;  ///< Counts only the parts sent to other ranks.
};

/// The ranks of the job. Needs MPI to be initialised. Every rank makes the same calls in turn.
class World {
 public:
  World() {
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &size_);
  }

  int rank() const { return rank_; }
  int size() const { return size_; }
  const Traffic& traffic() const { return traffic_; }

  /// Replaces `values` with their sum over the ranks.
  void all_reduce(std::span<float> values) {
    MPI_Allreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_FLOAT, MPI_SUM,
                  MPI_COMM_WORLD);
    traffic_.all_reduce_bytes += static_cast<std::int64_t>(values.size_bytes());
  }

  /// `parts` holds counts[r] values for each rank r in turn, and `counts` is the same on all ranks.
  /// Returns what each rank had for this one: [ranks, counts[rank()]].
  std::vector<float> all_to_all(std::span<const float> parts, const std::vector<int>& counts) {
    const std::vector<int> received_counts(size_, counts[rank_]);
    std::vector<float> received(static_cast<std::size_t>(size_) * counts[rank_]);
    MPI_Alltoallv(parts.data(), counts.data(), displacements(counts).data(), MPI_FLOAT,
                  received.data(), received_counts.data(), displacements(received_counts).data(),
                  MPI_FLOAT, MPI_COMM_WORLD);
    traffic_.all_to_all_bytes += (std::ssize(parts) - counts[rank_]) * std::int64_t{sizeof(float)};
    return received;
  }

  /// Each rank's `value`, for the report.
  std::vector<std::int64_t> all_gather(std::int64_t value) const {
    std::vector<std::int64_t> values(size_);
    MPI_Allgather(&value, 1, MPI_INT64_T, values.data(), 1, MPI_INT64_T, MPI_COMM_WORLD);
    return values;
  }

 private:
  static std::vector<int> displacements(const std::vector<int>& counts) {
    std::vector<int> starts(counts.size());
    std::exclusive_scan(counts.begin(), counts.end(), starts.begin(), 0);
    return starts;
  }

  int rank_ = 0;
  int size_ = 1;
  Traffic traffic_;
};

}  // namespace distributed
