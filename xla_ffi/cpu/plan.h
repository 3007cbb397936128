// Checks on a routing, and look-ups in it.
#pragma once

#include <algorithm>
#include <bit>
#include <span>
#include <vector>

#include "xla_ffi/protocol/failures.h"

namespace uccl_ep::cpu {

inline std::span<const Arrival> arrivals_from(const Plan& plan, uint32_t source) {
  return {plan.arrivals + plan.source_starts[source],
          plan.arrivals + plan.source_starts[source + 1]};
}

// Returns the leading entries of `arrivals` that belong to `token`.
inline std::span<const Arrival> arrivals_of(std::span<const Arrival> arrivals, int32_t token,
                                            int32_t top_k) {
  size_t count = 0;
  while (count < arrivals.size() && arrivals[count].slot / top_k == token) ++count;
  return arrivals.first(count);
}

constexpr bool has_valid_start(const Plan& plan, const Shape& shape, uint32_t source) {
  const int32_t* starts = plan.source_starts;
  return starts[0] == 0 && starts[source] <= starts[source + 1] &&
         starts[source + 1] <= shape.capacity;
}

// `previous` is the slot of the source's arrival before this one, or -1.
constexpr Damage damage_of(const Plan& plan, const Shape& shape, Arrival arrival,
                           int32_t previous) {
  const auto [slot, row] = arrival;
  if (slot < 0 || slot <= previous || slot >= shape.slots()) return Damage::kSlots;
  const bool in_use = row >= 0 && row < shape.capacity && plan.expert_index[row] >= 0;
  return in_use ? Damage::kNone : Damage::kRows;
}

inline Damage find_damage(const Plan& plan, const Shape& shape, uint32_t ranks) {
  const auto is_valid = [&](int32_t id) { return shape.is_valid_id(id); };
  if (!std::all_of(plan.ids, plan.ids + shape.slots(), is_valid)) return Damage::kExpertIds;
  for (uint32_t source = 0; source < ranks; ++source) {
    if (!has_valid_start(plan, shape, source)) return Damage::kRowCounts;
  }
  uint32_t unclaimed = 0;  // This cancels out if each row in use has exactly one arrival.
  for (int32_t row = 0; row < shape.capacity; ++row) {
    if (plan.expert_index[row] >= 0) unclaimed += slot_digest(row, 0);
  }
  for (uint32_t source = 0; source < ranks; ++source) {
    for (int32_t previous = -1; const Arrival& arrival : arrivals_from(plan, source)) {
      const Damage damage = damage_of(plan, shape, arrival, previous);
      if (damage != Damage::kNone) return damage;
      previous = arrival.slot;
      unclaimed -= slot_digest(arrival.row, 0);
    }
  }
  return unclaimed == 0 ? Damage::kNone : Damage::kRows;
}

// Finds the ranks that hold a token's experts. With `hops`, a forwarder stands for its whole host.
class Destinations {
 public:
  Destinations(const int32_t* ids, const Shape& shape, uint32_t ranks, const Hop* hops)
      : ids_(ids),
        hops_(hops),
        top_k_(shape.top_k),
        local_experts_(shape.experts / ranks),
        found_(divide_up(ranks, 64)) {}

  uint32_t rank_of(uint32_t id) const { return destination_for(hops_, id / local_experts_); }

  // Returns each rank once, in ascending order. The result lasts until the next call.
  std::span<const uint32_t> of(int32_t token) {
    // A bitmap sorts them without a branch for each slot, which would often be mispredicted.
    for (int32_t id : std::span(ids_ + token * top_k_, top_k_)) {
      if (id < 0) continue;
      const uint32_t rank = rank_of(id);
      found_[rank / 64] |= uint64_t{1} << rank % 64;
    }
    ranks_.clear();
    for (uint32_t word = 0; word < found_.size(); ++word) {
      for (uint64_t& bits = found_[word]; bits != 0; bits &= bits - 1) {
        ranks_.push_back(64 * word + std::countr_zero(bits));
      }
    }
    return ranks_;
  }

 private:
  const int32_t* ids_;
  const Hop* hops_;
  size_t top_k_;
  uint32_t local_experts_;
  std::vector<uint64_t> found_;  // This is all zeros between calls.
  std::vector<uint32_t> ranks_;
};

}  // namespace uccl_ep::cpu
