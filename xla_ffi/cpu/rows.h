// The inner loops: copying, summing and multiplying rows, for the processor at hand.
// Every variant gives the same bits, by the rules in xla_ffi/protocol/element.h.
#pragma once

#include <cstddef>

#include "xla_ffi/protocol/element.h"

namespace uccl_ep::cpu {

// kStream bypasses the cache, for outputs too large to stay there. Call fence() before another
// thread reads them.
enum class Store { kCached, kStream };

struct Term {
  const std::byte* row;
  const std::byte* weight;  // This has the type of the arithmetic. Null means one.
};

// This is [count, depth] rows times a [depth, columns] matrix. Sums start from +0.
struct Product {
  static constexpr size_t kBand = 16;  // This many rows of the matrix are taken at once.

  std::byte* out;
  const std::byte* rows;
  const std::byte* matrix;
  size_t count, depth, columns;
  std::byte* scratch = nullptr;  // This must start on a cache line.

  static constexpr size_t scratch_bytes(size_t count, size_t columns, Element element) {
    return count * ((columns + 31) / 32 * 32) * scalar_bytes(element);
  }
};

// This is a [rows, depth] matrix times a [depth, columns] one. Sums start from +0.
struct BlockProduct {
  static constexpr size_t kBlockRows = 48;  // This many rows are packed at once.
  static constexpr size_t kMostRows = 12 * kBlockRows;

  struct Factor {
    const std::byte* data;
    size_t stride;     // A step along the axis that is not contiguous takes this many bytes.
    bool along_depth;  // This says whether the contiguous axis is the depth.
  };

  std::byte* out;
  size_t out_stride;
  Factor left, right;
  size_t rows, depth, columns;
  std::byte* scratch = nullptr;  // This must start on a cache line.

  // There is room for a block of each factor, and for 256 columns of sums.
  static constexpr size_t scratch_bytes(size_t scalar_bytes) {
    return (640 << 10) + kMostRows * 256 * scalar_bytes;
  }
};
using MultiplyBlocks = void(const BlockProduct& product);

// These are the kernels in tunable/, which an installed kernel may replace: see tuned_abi.h.
using Sum = void(std::byte* out, const Term* terms, size_t count, size_t bytes, Store store);
using Expand = void(std::byte* const* outs, size_t count, const std::byte* in, size_t bytes,
                    Store store);
using Quantise = void(std::byte* out, const std::byte* in, Fp8Row row, Wire wire);

struct RowKernels {
  struct Arithmetic {
    Sum* sum;
    void (*dot)(std::byte* out, const std::byte* a, const std::byte* b, size_t bytes);
    void (*multiply)(const Product& product);
    MultiplyBlocks* multiply_blocks;

    // These convert to and from an FP8 wire, and are null for float64.
    Quantise* quantise;
    void (*dequantise)(std::byte* out, const std::byte* in, Fp8Row row);
  };

  const char* name;
  Expand* expand;
  void (*zero)(std::byte* out, size_t bytes, Store store);
  void (*fence)();
  Arithmetic arithmetic[4];  // Element is the index.
};

// Each needs its instruction set, so get them through row_kernels().
extern const RowKernels kPortableKernels;
extern const RowKernels kAvx2Kernels;
extern const RowKernels kAvx512Kernels;

// This needs AVX-512 BF16, so get it through block_multiplier(). Alone among these kernels it has
// its own last bits: it adds each pair of terms in the processor's order, and flushes subnormals.
MultiplyBlocks multiply_blocks_in_pairs;

}  // namespace uccl_ep::cpu
