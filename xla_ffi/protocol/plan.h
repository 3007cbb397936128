// A call's shape, the arrays of its routing and the checks on them.
//
// A rank has T tokens that each choose K of E experts. Each of R ranks has El experts and C rows.
#pragma once

#include "xla_ffi/protocol/element.h"
#include "xla_ffi/protocol/layout.h"

namespace uccl_ep {

struct Shape {
  int32_t tokens = 0;
  int32_t top_k = 0;
  int32_t experts = 0;
  int32_t capacity = 0;
  int32_t align = 1;
  bool zero_padding = true;
  bool forwarded = false;  // Tokens go to other hosts through forwarders, where there are any.

  constexpr int32_t slots() const { return tokens * top_k; }
  constexpr bool is_valid_id(int32_t id) const { return id >= -1 && id < experts; }
  constexpr bool is_valid_count(uint32_t n) const { return n <= static_cast<uint32_t>(slots()); }
};

constexpr ForwardingCounts forwarding_of(const BufferLayout& layout, const Shape& shape) {
  return shape.forwarded ? layout.forwarding : ForwardingCounts{};
}

enum RoutingStatus : int32_t { kRoutingOk = 0, kOverflow = 1, kBadExpertId = 2, kGroupEnded = 3 };

// An arrival says which row one of a source's slots was given.
struct Arrival {
  int32_t slot, row;
};

// A dispatch writes the plan, and later calls follow it.
struct Plan {
  int32_t* ids;            // [T, K]: each slot's expert, or -1 if it has no row.
  Arrival* arrivals;       // [C]: the rows in use, by source and then by slot.
  int32_t* source_starts;  // [R + 1]: where each source begins in `arrivals`.
  int32_t* expert_index;   // [C]: each row's local expert, or -1.
  int32_t* status;         // []

  // Only the GPU kernels have this, and gpu/plan_layout.h describes it.
  int32_t* layout = nullptr;
  uint64_t layout_words = 0;
};

// A plan comes back from user code, so the kernels check each index in it before they use it.
enum class Damage : uint32_t { kNone, kExpertIds, kRowCounts, kSlots, kRows };

// A dispatch takes and gives these besides its plan and its payload.
struct Routing {
  const int32_t* requested_ids;  // [T, K], unchecked.
  bool drop;                     // Overflow drops slots, and is no error.
  int32_t* group_sizes;          // [El]
  int32_t* demand;               // [El]
  int32_t* capacity_needed;      // []: the rows that the busiest rank needs.
};

// A fault says why a routing's status is not zero.
struct RoutingFault {
  RoutingStatus status = kRoutingOk;
  int32_t rank = 0;
  int64_t found = 0;  // This is the number of rows needed, or the bad id.
  int32_t limit = 0;  // This is the capacity, or the number of experts.
  int32_t token = 0;  // This token has the bad id.

  // XLA's own operations find some faults, and give them as five words. _src/runtime/faults.py
  // lists the statuses that only those have.
  static constexpr uint32_t kFields = 5;
  static constexpr RoutingFault from_fields(const int32_t* field) {
    return {static_cast<RoutingStatus>(field[0]), field[1], field[2], field[3], field[4]};
  }
};

struct RowType {
  size_t bytes = 0;
  Element element = Element::kOpaque;

  constexpr Fp8Row as_fp8() const { return {bytes / element_bytes(element)}; }
};

// A call's scalars, such as weights, are [T, K] at the source and [C] at the experts.
struct Scalars {
  const std::byte* in = nullptr;
  std::byte* out = nullptr;
  size_t bytes = 0;  // This is the size of one, or zero if the call has none.
};

// A scatter writes each output from a token's vector, for each of the token's rows r.
struct RowOutput {
  enum Kind {
    kCopy,   // out[r] = vector
    kScale,  // out[r] = vector * operand[r]
    kDot,    // out[r] = dot(vector, operand[r])

    // These keep a vector as it was on an FP8 wire. The second must directly follow the first.
    kCodes,
    kScales,
  };

  Kind kind;
  uint32_t vector;
  const std::byte* operand;
  std::byte* out;

  // Returns the size of out[r], for a vector of this type.
  constexpr size_t bytes(const RowType& type) const {
    if (kind == kCodes) return type.as_fp8().channels;
    if (kind == kScales) return type.as_fp8().scales_bytes();
    return kind == kDot ? scalar_bytes(type.element) : type.bytes;
  }
};

// A scatter sends these [T, H] arrays, of H channels.
struct TokenVectors {
  const std::byte* tokens;
  RowType type;
  Wire wire = Wire::kAsItIs;  // FP8 serves only copies, and never float64.

  constexpr size_t wire_bytes() const {
    return wire == Wire::kAsItIs ? type.bytes : type.as_fp8().bytes();
  }
};

// A gather sums these [C, H] rows with their [C] weights. Null weights stand for ones.
struct WeightedRows {
  const std::byte* rows;
  const std::byte* weights;
};

}  // namespace uccl_ep
