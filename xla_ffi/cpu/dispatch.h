// Routing and scatter in one trip.
#pragma once

#include <functional>

#include "xla_ffi/cpu/scatter.h"

namespace uccl_ep::cpu {

// Why a routing's status is not zero.
struct RoutingFault {
  RoutingStatus status = kRoutingOk;
  int32_t rank = 0;
  int64_t found = 0;  // The rows needed, or the bad id.
  int32_t limit = 0;  // The capacity, or the number of experts.
  int32_t token = 0;  // The one with the bad id.
};

struct DispatchData {
  const int32_t* requested_ids;  // [T, K], unchecked.
  bool drop;                     // Whether overflow is allowed.

  // The fields of a Plan, to fill.
  int32_t* ids;
  Arrival* arrivals;
  int32_t* source_starts;
  int32_t* expert_index;
  int32_t* status;

  int32_t* group_sizes;  // [El]
  int32_t* demand;       // [El]
  int32_t* scratch;      // [dispatch_scratch_words()]
  std::function<void(const RoutingFault&)> on_fault;
};

uint64_t dispatch_scratch_words(const WindowLayout& layout, uint64_t slots, uint32_t experts);

std::unique_ptr<Exchange> make_dispatch(const Turn& turn, const Shape& shape, DispatchData routing,
                                        ScatterData data);

}  // namespace uccl_ep::cpu
