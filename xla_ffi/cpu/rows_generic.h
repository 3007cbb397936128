// The row kernels, written once over vectors of any width.
//
// Each rows_*.cc includes this with its own compiler flags. All of it has internal linkage, and it
// calls no inline function of the standard library, so that the linker cannot hand code built for
// one instruction set to another.
#pragma once

#include "xla_ffi/cpu/block_product.h"
#include "xla_ffi/cpu/product.h"
#include "xla_ffi/cpu/tunable/combine.h"
#include "xla_ffi/cpu/tunable/expand.h"
#include "xla_ffi/cpu/tunable/quantize.h"

namespace uccl_ep::cpu {
namespace {

template <typename Isa, typename Format>
void dot(std::byte* out, const std::byte* a, const std::byte* b, size_t bytes) {
  using Numbers = typename Format::Numbers;
  constexpr size_t kLanes = Isa::kBytes / sizeof(typename Format::Scalar);
  constexpr size_t kVectors = kDotAccumulators / kLanes;
  constexpr size_t kStep = Isa::kBytes / Format::kParts;

  Numbers sums[kVectors] = {};
  size_t at = 0;
  for (; at + kStep <= bytes; at += kStep) {
    Numbers& sum = sums[at / kStep % kVectors];
    sum = Isa::fma(Format::in_order(a + at), Format::in_order(b + at), sum);
  }
  if (at < bytes) {
    // The padding is made to add -0, which leaves any accumulator as it is.
    Numbers& sum = sums[at / kStep % kVectors];
    Numbers left = Format::in_order(Padded<kStep>(a + at, bytes - at).data);
    for (size_t i = (bytes - at) * kLanes / kStep; i < kLanes; ++i) left[i] = -left[i];
    sum = Isa::fma(left, Format::in_order(Padded<kStep>(b + at, bytes - at).data), sum);
  }
  for (size_t half = kVectors / 2; half > 0; half /= 2) {
    for (size_t v = 0; v < half; ++v) sums[v] += sums[v + half];
  }
  for (size_t half = kLanes / 2; half > 0; half /= 2) {
    for (size_t i = 0; i < half; ++i) sums[0][i] += sums[0][i + half];
  }
  const Numbers result = with_one_nan(sums[0]);
  __builtin_memcpy(out, &result, sizeof(typename Format::Scalar));
}

// A NaN comes only with a scale that is NaN, so it needs no case here.
template <typename Isa>
typename Isa::Floats from_e4m3(typename Isa::Words codes) {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  const Words magnitude = codes & 0x7f;
  const Words subnormal = (Words)((Floats)(magnitude + 0x46800000) - 0x1p14f);
  return (Floats)((magnitude < 8 ? subnormal : (magnitude << 20) + 0x3c000000) | (codes & 0x80)
                                                                                     << 24);
}

template <typename Isa, typename Format>
void dequantise_block(std::byte* out, const std::byte* codes, float scale) {
  constexpr size_t kLanes = Isa::kBytes / 4;
  for (size_t v = 0; v < kBlock / kLanes; ++v) {
    const auto words = Isa::from_codes(load<typename Isa::Codes>(codes + v * kLanes));
    const auto values = Format::stored(from_e4m3<Isa>(words) * scale);
    __builtin_memcpy(out + v * sizeof(values), &values, sizeof(values));
  }
}

template <typename Isa, typename Format>
void dequantise(std::byte* out, const std::byte* in, Fp8Row row) {
  constexpr size_t kElement = 4 / Format::kParts;
  const std::byte* scale = in + row.scales_offset();
  size_t at = 0;
  for (; at + kBlock <= row.channels; at += kBlock, scale += 4) {
    dequantise_block<Isa, Format>(out + at * kElement, in + at, load<float>(scale));
  }
  if (const size_t left = row.channels - at) {
    std::byte values[kBlock * kElement];
    dequantise_block<Isa, Format>(values, Padded<kBlock>(in + at, left).data, load<float>(scale));
    __builtin_memcpy(out + at * kElement, values, left * kElement);
  }
}

template <typename Isa>
void zero(std::byte* out, size_t bytes, Store store) {
  size_t at = 0;
  if (store == Store::kStream && bytes >= 4 * kLine) {
    at = to_next_line(out);
    __builtin_memset(out, 0, at);
    for (; at + kLine <= bytes; at += kLine) {
      for (size_t v = 0; v < kLine; v += Isa::kBytes)
        Isa::stream(out + at + v, typename Isa::Words{});
    }
  }
  if (at < bytes) __builtin_memset(out + at, 0, bytes - at);
}

template <typename Isa, typename Format>
constexpr RowKernels::Arithmetic kArithmetic{sum<Isa, Format>,
                                             dot<Isa, Format>,
                                             Multiplier<Isa, Format>::multiply,
                                             BlockMultiplier<Isa, Format>::multiply,
                                             quantise<Isa, Format>,
                                             dequantise<Isa, Format>};

template <typename Isa>
constexpr RowKernels make_row_kernels(const char* name) {
  return {name,
          expand<Isa>,
          zero<Isa>,
          Isa::fence,
          {kArithmetic<Isa, Float16<Isa>>,
           kArithmetic<Isa, BFloat16<Isa>>,
           kArithmetic<Isa, Native<Isa, float>>,
           {sum<Isa, Native<Isa, double>>, dot<Isa, Native<Isa, double>>,
            Multiplier<Isa, Native<Isa, double>>::multiply,
            BlockMultiplier<Isa, Native<Isa, double>>::multiply}}};
}

}  // namespace
}  // namespace uccl_ep::cpu
