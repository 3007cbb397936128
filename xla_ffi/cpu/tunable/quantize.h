// A row onto an FP8 wire, by the rules in xla_ffi/element.h.
#pragma once

#include "xla_ffi/cpu/formats.h"

namespace uccl_ep::cpu {
namespace {

constexpr size_t kInputAhead = 0;  // Bytes to prefetch ahead.
constexpr int kVectorsUnrolled = 16;

// The values are at most 448, or NaN.
template <typename Isa>
typename Isa::Words to_e4m3(typename Isa::Floats values) {
  using Words = typename Isa::Words;
  const Words bits = (Words)values, magnitude = bits & 0x7fffffff;
  const Words normal = (magnitude - 0x3c000000 + 0x7ffff + (magnitude >> 20 & 1)) >> 20;
  // Float32 numbers near 2^14 are spaced as E4M3's subnormals are, so this add rounds.
  const Words subnormal = (Words)((typename Isa::Floats)magnitude + 0x1p14f) - 0x46800000;
  const Words code = (magnitude < 0x3c800000 ? subnormal : normal) | (bits >> 24 & 0x80);
  return (code | (Words)(values != values)) & 0xff;
}

template <typename Isa, typename Format>
void quantise_block(std::byte* codes, std::byte* scale, const std::byte* in, Wire wire) {
  constexpr size_t kLanes = Isa::kBytes / 4, kStep = Isa::kBytes / Format::kParts;
  typename Isa::Words greatest{};  // As bits, a NaN is greater than any number.
  for (size_t v = 0; v < kBlock / kLanes; ++v) {
    const auto magnitude = (typename Isa::Words)Format::in_order(in + v * kStep) & 0x7fffffff;
    greatest = magnitude > greatest ? magnitude : greatest;
  }
  uint32_t most = 0;
  for (size_t i = 0; i < kLanes; ++i) most = greatest[i] > most ? greatest[i] : most;
  const float quotient = __builtin_bit_cast(float, most) / Fp8Row::kGreatest;
  const uint32_t bits = Fp8Row::scale_for(__builtin_bit_cast(uint32_t, quotient), wire);
  __builtin_memcpy(scale, &bits, sizeof(bits));
#pragma GCC unroll kVectorsUnrolled
  for (size_t v = 0; v < kBlock / kLanes; ++v) {
    const auto scaled = Format::in_order(in + v * kStep) / __builtin_bit_cast(float, bits);
    const auto packed = Isa::to_codes(to_e4m3<Isa>(scaled));
    __builtin_memcpy(codes + v * kLanes, &packed, kLanes);
  }
}

template <typename Isa, typename Format>
void quantise(std::byte* out, const std::byte* in, Fp8Row row, Wire wire) {
  constexpr size_t kElement = 4 / Format::kParts;
  std::byte* scale = out + row.scales_offset();
  size_t at = 0;
  for (; at + kBlock <= row.channels; at += kBlock, scale += 4) {
    for (size_t line = 0; kInputAhead > 0 && line < kBlock * kElement; line += kLine) {
      __builtin_prefetch(in + at * kElement + line + kInputAhead);
    }
    quantise_block<Isa, Format>(out + at, scale, in + at * kElement, wire);
  }
  if (const size_t left = row.channels - at) {
    std::byte codes[kBlock];
    const Padded<kBlock * kElement> padded(in + at * kElement, left * kElement);
    quantise_block<Isa, Format>(codes, scale, padded.data, wire);
    __builtin_memcpy(out + at, codes, left);
  }
}

}  // namespace
}  // namespace uccl_ep::cpu
