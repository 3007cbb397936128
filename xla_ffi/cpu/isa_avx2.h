// What AVX2, with FMA and F16C, does better than plain vector code.
#pragma once

#include <immintrin.h>

#include "xla_ffi/cpu/formats.h"

namespace uccl_ep::cpu {
namespace {

struct Avx2 : GenericIsa<32> {
  static Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  static Doubles fma(Doubles a, Doubles b, Doubles c) { return _mm256_fmadd_pd(a, b, c); }
  static Words widen(Halves halves) { return (Words)_mm256_cvtepu16_epi32((__m128i)halves); }
  static Words from_codes(Codes codes) {
    return (Words)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((long long)codes));
  }
  static Halves narrow(Words words) {
    const auto both = (__m256i)words;
    return (Halves)_mm_packus_epi32(_mm256_castsi256_si128(both),
                                    _mm256_extracti128_si256(both, 1));
  }
  static Codes to_codes(Words words) {
    const auto halves = (__m128i)narrow(words);
    return (Codes)_mm_cvtsi128_si64(_mm_packus_epi16(halves, halves));
  }
  static Floats from_f16(Halves halves) { return _mm256_cvtph_ps((__m128i)halves); }
  static Halves to_f16(Floats values) {
    return (Halves)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
  }
  static void stream(std::byte* to, Words value) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to), (__m256i)value);
  }
};

}  // namespace
}  // namespace uccl_ep::cpu
