// The inner loops: copying, summing and multiplying rows, for the processor at hand.
//
// Every variant gives the same bits. The rules that make it so:
// - Arithmetic is in float32, or float64 for float64 rows, with subnormals.
// - A sum starts from -0 and takes its terms in order, each with one fused multiply-add.
// - A dot product adds element i into accumulator i % 256, which starts from +0, also fused. It
//   then folds the upper half of the accumulators onto the lower until one is left.
// - Results round to nearest even, and every NaN becomes the NaN with all bits set.
#pragma once

#include <cstddef>

namespace uccl_ep::cpu {

enum class Element { kF16, kBF16, kF32, kF64, kOpaque };

// A value of any of the float types that is made of this byte is NaN.
inline constexpr std::byte kNanByte{0xff};

// kStream bypasses the cache, for outputs too large to stay there. Call fence() before another
// thread reads them.
enum class Store { kCached, kStream };

struct Term {
  const std::byte* row;
  const std::byte* weight;  // In the type of the arithmetic. Null means one.
};

struct RowKernels {
  struct Arithmetic {
    void (*sum)(std::byte* out, const Term* terms, size_t count, size_t bytes, Store store);
    void (*dot)(std::byte* out, const std::byte* a, const std::byte* b, size_t bytes);
  };

  const char* name;
  void (*copy)(std::byte* out, const std::byte* in, size_t bytes, Store store);
  void (*zero)(std::byte* out, size_t bytes, Store store);
  void (*fence)();
  Arithmetic arithmetic[4];  // By Element.
};

// One for each instruction set. Use one only if the processor has it: see row_kernels().
extern const RowKernels kPortableKernels;
extern const RowKernels kAvx2Kernels;
extern const RowKernels kAvx512Kernels;

}  // namespace uccl_ep::cpu
