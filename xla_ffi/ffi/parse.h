// Turns a custom call's buffers and attributes into a Call. It reads no buffer, on any platform.
#pragma once

#include <string_view>

#include "xla/ffi/api/ffi.h"
#include "xla_ffi/runtime/call.h"

namespace uccl_ep {

enum OperationKind { kDispatch, kScatter, kSpread, kGather, kCombine, kRagged };
inline constexpr const char* kOperationNames[] = {"dispatch", "scatter", "spread",
                                                  "gather",   "combine", "ragged_all_to_all"};

struct Attributes {
  std::string_view group, site;
  int32_t experts, capacity, align;
  bool zero_padding, forwarded;
  int32_t option;
  int32_t stage, wire;  // These hold a Stage and a Wire.
  int64_t quantised;    // Bit i is set if array i of a dispatch travels in that wire format.
  bool keep;            // Those arrays stay quantised when they arrive.
};

// The caller must fill in Call::complete.
Call parse_call(OperationKind kind, uint32_t ranks, const Attributes& attributes,
                xla::ffi::RemainingArgs arguments, xla::ffi::RemainingRets results);

}  // namespace uccl_ep
