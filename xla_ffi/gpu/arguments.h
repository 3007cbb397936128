// Turns an operation into the arguments of its kernels.
#pragma once

#include <string_view>

#include "xla_ffi/gpu/call.h"
#include "xla_ffi/protocol/operation.h"

namespace uccl_ep::gpu {

// Returns the size of Operation::scratch, which is the same for every device.
uint64_t scratch_bytes(const BufferLayout& layout, const Shape& shape, Call::Kind kind);

// Returns the size of Plan::layout.
uint64_t layout_words(const BufferLayout& layout, const Shape& shape);

// The caller must set Call::state, Call::phase and Call::schedule. Throws if the operation does not
// fit.
Call make_call(const BufferLayout& layout, const Operation& operation,
               std::string_view description);

}  // namespace uccl_ep::gpu
