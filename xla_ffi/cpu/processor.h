// Choices that depend on the machine: which row kernels to run, and how to write an output.
#pragma once

#include <vector>

#include "xla_ffi/cpu/rows.h"

namespace uccl_ep::cpu {

// Returns the variants that this processor can run, fastest first.
std::vector<const RowKernels*> supported_row_kernels();

// Returns the fastest variant, or the one that the variable JAX_UCCL_EP_CPU_KERNELS names.
const RowKernels& row_kernels();

// Returns the fastest block product that goes with row_kernels().
MultiplyBlocks* block_multiplier(Element element);

// Returns whether that uses the best instructions that this processor has for the type. It has no
// code for matrix units such as AMX, and its portable code is not tuned for any processor.
bool block_multiplier_is_tuned(Element element);

struct alignas(64) CacheLine {
  std::byte bytes[64];
};

inline constexpr size_t kStreamFromBytes = 4 << 20;

// Readies an output that is about to be written, and says how to write it.
Store prepare_output(std::byte* data, size_t bytes);

// Zeroes a long run of an output.
void clear(std::byte* data, size_t bytes, Store store);

inline const RowKernels::Arithmetic& arithmetic(Element element) {
  return row_kernels().arithmetic[static_cast<int>(element)];
}

}  // namespace uccl_ep::cpu
