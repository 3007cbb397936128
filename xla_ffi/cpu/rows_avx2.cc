// The row kernels for AVX2, with FMA and F16C.
#include <immintrin.h>

#include "xla_ffi/cpu/rows_generic.h"

namespace uccl_ep::cpu {
namespace {

struct Avx2 : GenericIsa<32> {
  static Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  static Doubles fma(Doubles a, Doubles b, Doubles c) { return _mm256_fmadd_pd(a, b, c); }
  static Words widen(Halves halves) { return (Words)_mm256_cvtepu16_epi32((__m128i)halves); }
  static Floats from_f16(Halves halves) { return _mm256_cvtph_ps((__m128i)halves); }
  static Halves to_f16(Floats values) {
    return (Halves)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
  }
  static void stream(std::byte* to, Words value) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to), (__m256i)value);
  }
  static void fence() { _mm_sfence(); }
};

}  // namespace

constinit const RowKernels kAvx2Kernels = make_row_kernels<Avx2>("avx2");

}  // namespace uccl_ep::cpu
