// The shape of a call and the arrays of a routing, as kernels see them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "xla_ffi/cpu/rows.h"
#include "xla_ffi/layout.h"

namespace uccl_ep::cpu {

struct Shape {
  int32_t tokens = 0;
  int32_t top_k = 0;
  int32_t experts = 0;  // Of all ranks.
  int32_t capacity = 0;
  int32_t align = 1;
  bool zero_padding = true;

  int32_t slots() const { return tokens * top_k; }
};

// What a dispatch leaves for later calls.
struct Plan {
  const int32_t* ids;            // [T, K]: each slot's expert, or -1 if it has no row.
  const Arrival* arrivals;       // [C]: the rows in use, by source and then by slot.
  const int32_t* source_starts;  // [R + 1]: where each source begins in `arrivals`.
  const int32_t* expert_index;   // [C]: each row's local expert, or -1.
  const int32_t* status;         // []

  std::span<const Arrival> from(uint32_t source) const {
    return {arrivals + source_starts[source], arrivals + source_starts[source + 1]};
  }

  // A plan comes back from user code. Throws unless every index in it is in range and in order.
  void validate(const Shape& shape, uint32_t ranks) const;
};

// The leading entries of `arrivals` that belong to `token`.
std::span<const Arrival> arrivals_of(std::span<const Arrival> arrivals, int32_t token,
                                     int32_t top_k);

// The size and type of each row of an array.
struct RowType {
  size_t bytes = 0;
  Element element = Element::kOpaque;
};

// The scalars that travel with a call: [T, K] at the source and [C] at the experts.
struct Scalars {
  const std::byte* in = nullptr;
  std::byte* out = nullptr;
  size_t bytes = 0;  // Of one. Zero if there are none.
};

// The ranks that hold a token's experts, each once, in ascending order.
class Destinations {
 public:
  Destinations(const int32_t* ids, const Shape& shape, uint32_t ranks)
      : ids_(ids), top_k_(shape.top_k), local_experts_(shape.experts / ranks) {}

  uint32_t rank_of(int32_t expert) const { return static_cast<uint32_t>(expert) / local_experts_; }

  // The result lasts until the next call.
  std::span<const uint32_t> of(int32_t token);

 private:
  const int32_t* ids_;
  size_t top_k_;
  uint32_t local_experts_;
  std::vector<uint32_t> ranks_;
};

}  // namespace uccl_ep::cpu
