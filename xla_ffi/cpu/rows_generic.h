// The row kernels, written once over vectors of any width.
//
// Each rows_*.cc includes this with its own compiler flags. All of it has internal linkage, and it
// calls no inline function of the standard library, so that the linker cannot hand code built for
// one instruction set to another.
#pragma once

#include "xla_ffi/cpu/fp8.h"
#include "xla_ffi/cpu/product.h"

namespace uccl_ep::cpu {
namespace {

// Sums `kVectors` stored vectors of each term, from byte `at`, in registers.
template <typename Isa, typename Format, size_t kVectors, bool kPartial = false>
[[gnu::always_inline]] inline void sum_block(std::byte* out, const Term* terms, size_t count,
                                             size_t at, bool stream, size_t bytes = 0) {
  using Numbers = typename Format::Numbers;
  using Scalar = typename Format::Scalar;
  constexpr size_t kPrefetchBytes = 1024;

  Numbers sums[kVectors][Format::kParts];
  for (auto& parts : sums) {
    for (Numbers& part : parts) part = -Numbers{};
  }
  for (size_t t = 0; t < count; ++t) {
    const std::byte* row = terms[t].row + at;
    const Numbers weight = (terms[t].weight ? load<Scalar>(terms[t].weight) : 1) - Numbers{};
#pragma GCC unroll 8
    for (size_t v = 0; v < kVectors; ++v) {
      Numbers parts[Format::kParts];
      if constexpr (kPartial) {
        Format::unpack(Padded<Isa::kBytes>(row, bytes).data, parts);
      } else {
        if (v * Isa::kBytes % kLine == 0)
          __builtin_prefetch(row + v * Isa::kBytes + kPrefetchBytes);
        Format::unpack(row + v * Isa::kBytes, parts);
      }
      for (size_t p = 0; p < Format::kParts; ++p) {
        sums[v][p] = Isa::fma(weight, parts[p], sums[v][p]);
      }
    }
  }
#pragma GCC unroll 8
  for (size_t v = 0; v < kVectors; ++v) {
    const auto packed = Format::pack(sums[v]);
    if (stream) {
      Isa::stream(out + at + v * Isa::kBytes, packed);
    } else {
      __builtin_memcpy(out + at + v * Isa::kBytes, &packed, kPartial ? bytes : Isa::kBytes);
    }
  }
}

template <typename Isa, typename Format>
void sum(std::byte* out, const Term* terms, size_t count, size_t bytes, Store store) {
  constexpr size_t kVectors = 8 / Format::kParts;  // Eight accumulators hide the latency of FMA.
  const bool stream = store == Store::kStream && reinterpret_cast<uintptr_t>(out) % kLine == 0;
  size_t at = 0;
  for (; at + kVectors * Isa::kBytes <= bytes; at += kVectors * Isa::kBytes) {
    sum_block<Isa, Format, kVectors>(out, terms, count, at, stream);
  }
  for (; at + Isa::kBytes <= bytes; at += Isa::kBytes) {
    sum_block<Isa, Format, 1>(out, terms, count, at, false);
  }
  if (at < bytes) sum_block<Isa, Format, 1, true>(out, terms, count, at, false, bytes - at);
}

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

// Streams the whole cache lines of `out` from `vector_at(offset)`, and leaves the ends to `rest`.
template <typename Isa, typename VectorAt, typename Rest>
void stream_lines(std::byte* out, size_t bytes, Store store, VectorAt vector_at, Rest rest) {
  if (store == Store::kCached || bytes < 4 * kLine) return rest(0, bytes);
  size_t at = -reinterpret_cast<uintptr_t>(out) % kLine;
  if (at > 0) rest(0, at);
  for (; at + kLine <= bytes; at += kLine) {
    for (size_t v = 0; v < kLine; v += Isa::kBytes) Isa::stream(out + at + v, vector_at(at + v));
  }
  if (at < bytes) rest(at, bytes - at);
}

template <typename Isa>
void copy(std::byte* out, const std::byte* in, size_t bytes, Store store) {
  stream_lines<Isa>(
      out, bytes, store, [&](size_t at) { return load<typename Isa::Words>(in + at); },
      [&](size_t at, size_t count) { __builtin_memcpy(out + at, in + at, count); });
}

template <typename Isa>
void zero(std::byte* out, size_t bytes, Store store) {
  stream_lines<Isa>(
      out, bytes, store, [](size_t) { return typename Isa::Words{}; },
      [&](size_t at, size_t count) { __builtin_memset(out + at, 0, count); });
}

template <typename Isa, typename Format>
constexpr RowKernels::Arithmetic kArithmetic{sum<Isa, Format>, dot<Isa, Format>,
                                             Multiplier<Isa, Format>::multiply,
                                             quantise<Isa, Format>, dequantise<Isa, Format>};

template <typename Isa>
constexpr RowKernels make_row_kernels(const char* name) {
  return {name,
          copy<Isa>,
          zero<Isa>,
          Isa::fence,
          {kArithmetic<Isa, Float16<Isa>>,
           kArithmetic<Isa, BFloat16<Isa>>,
           kArithmetic<Isa, Native<Isa, float>>,
           {sum<Isa, Native<Isa, double>>, dot<Isa, Native<Isa, double>>,
            Multiplier<Isa, Native<Isa, double>>::multiply}}};
}

}  // namespace
}  // namespace uccl_ep::cpu
