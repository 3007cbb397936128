// What AVX-512F does better than plain vector code.
#pragma once

#include <immintrin.h>

#include "xla_ffi/cpu/formats.h"

namespace uccl_ep::cpu {
namespace {

struct Avx512 : GenericIsa<64> {
  static Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  static Doubles fma(Doubles a, Doubles b, Doubles c) { return _mm512_fmadd_pd(a, b, c); }
  static Words widen(Halves halves) { return (Words)_mm512_cvtepu16_epi32((__m256i)halves); }
  static Words from_codes(Codes codes) { return (Words)_mm512_cvtepu8_epi32((__m128i)codes); }
  static Halves narrow(Words words) { return (Halves)_mm512_cvtepi32_epi16((__m512i)words); }
  static Codes to_codes(Words words) { return (Codes)_mm512_cvtepi32_epi8((__m512i)words); }
  static Floats from_f16(Halves halves) { return _mm512_cvtph_ps((__m256i)halves); }
  static Halves to_f16(Floats values) {
    return (Halves)_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
  }
  static void stream(std::byte* to, Words value) {
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to), (__m512i)value);
  }
};

}  // namespace
}  // namespace uccl_ep::cpu
