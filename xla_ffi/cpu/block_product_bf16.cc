// The block product for AVX-512 BF16, whose one instruction multiplies and adds pairs of bfloat16s.
#include "xla_ffi/cpu/block_product.h"
#include "xla_ffi/cpu/isa_avx512.h"

namespace uccl_ep::cpu {
namespace {

// Each unit is two elements that are neighbours along the depth.
struct PairedUnits {
  using Unit = uint32_t;
  using Units = Avx512::Words;
  static constexpr size_t kDepth = 2;

  static Units along(const std::byte* from) { return load<Units>(from); }
  static Units across(const std::byte* from, size_t stride) {
    return Avx512::widen(load<Avx512::Halves>(from)) |
           Avx512::widen(load<Avx512::Halves>(from + stride)) << 16;
  }

  static Avx512::Floats multiply_add(Units a, Units b, Avx512::Floats sum) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
  }
};

}  // namespace

void multiply_blocks_in_pairs(const BlockProduct& product) {
  BlockMultiplier<Avx512, BFloat16<Avx512>, PairedUnits>::multiply(product);
}

}  // namespace uccl_ep::cpu
