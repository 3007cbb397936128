// A token, copied to its rows.
#pragma once

#include "xla_ffi/cpu/formats.h"

namespace uccl_ep::cpu {
namespace {

constexpr bool kMayStream = true;
constexpr size_t kStretch = 0;     // Bytes that go to every row before the next do. Zero is all.
constexpr size_t kTokenAhead = 0;  // Bytes to prefetch ahead.
constexpr int kLinesUnrolled = 1;

// Streams the whole cache lines of `out`.
template <typename Isa>
void stream_bytes(std::byte* out, const std::byte* in, size_t bytes) {
  size_t at = to_next_line(out);
  if (at > 0) __builtin_memcpy(out, in, at);
#pragma GCC unroll kLinesUnrolled
  for (; at + kLine <= bytes; at += kLine) {
    if (kTokenAhead > 0) __builtin_prefetch(in + at + kTokenAhead);
    for (size_t v = 0; v < kLine; v += Isa::kBytes) {
      Isa::stream(out + at + v, load<typename Isa::Words>(in + at + v));
    }
  }
  if (at < bytes) __builtin_memcpy(out + at, in + at, bytes - at);
}

template <typename Isa>
void expand(std::byte* const* outs, size_t count, const std::byte* in, size_t bytes, Store store) {
  for (size_t at = 0, length; at < bytes; at += length) {
    length = kStretch > 0 && bytes - at > kStretch ? kStretch : bytes - at;
    for (size_t i = 0; i < count; ++i) {
      if (kMayStream && store == Store::kStream && length >= 4 * kLine) {
        stream_bytes<Isa>(outs[i] + at, in + at, length);
      } else {
        __builtin_memcpy(outs[i] + at, in + at, length);
      }
    }
  }
}

}  // namespace
}  // namespace uccl_ep::cpu
