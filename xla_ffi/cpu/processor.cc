// Chooses the row kernels at run time, and prepares large outputs.
#include "xla_ffi/cpu/processor.h"

#include <malloc.h>
#include <sys/mman.h>
#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string>

#include "proxy/os/error.h"
#include "xla_ffi/protocol/integers.h"

namespace uccl_ep::cpu {
namespace {

constexpr size_t kHugePage = 2 << 20;
constexpr size_t kLargeBytes = 128 << 10;  // At first, glibc maps each block of this size afresh.
constexpr int kLargestKeptBytes = 32 << 20;

// XLA takes every output from malloc. glibc gives free memory back to the system in blocks about as
// large as a call's results, so by chance they are either reused, or faulted in again by the next
// call. These settings make it keep them, unless the user has tuned malloc.
void keep_freed_memory() {
#ifdef __GLIBC__
  const char* tunables = std::getenv("GLIBC_TUNABLES");
  if (tunables != nullptr && std::strstr(tunables, "glibc.malloc.") != nullptr) return;
  for (const char* name : {"MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_", "MALLOC_TOP_PAD_"}) {
    if (std::getenv(name) != nullptr) return;
  }
  // glibc adapts the first two by itself, and these are the highest values that it would reach.
  mallopt(M_MMAP_THRESHOLD, kLargestKeptBytes);
  mallopt(M_TRIM_THRESHOLD, 2 * kLargestKeptBytes);
  // Whatever those are, it unmaps a thread's empty heap if the heap before has this much room.
  mallopt(M_TOP_PAD, kLargestKeptBytes);
#endif
}

const RowKernels& choose_row_kernels() {
  const char* wanted = std::getenv("JAX_UCCL_EP_CPU_KERNELS");
  std::string names;
  for (const RowKernels* kernels : supported_row_kernels()) {
    if (wanted == nullptr || *wanted == 0 || std::strcmp(wanted, kernels->name) == 0)
      return *kernels;
    names += concat(names.empty() ? "" : ", ", kernels->name);
  }
  throw Error("JAX_UCCL_EP_CPU_KERNELS is '", wanted, "', but this processor runs only: ", names);
}

}  // namespace

std::vector<const RowKernels*> supported_row_kernels() {
  std::vector<const RowKernels*> result;
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512bw")) result.push_back(&kAvx512Kernels);
    result.push_back(&kAvx2Kernels);
  }
#endif
  result.push_back(&kPortableKernels);
  return result;
}

const RowKernels& row_kernels() {
  static const RowKernels& chosen = choose_row_kernels();
  return chosen;
}

MultiplyBlocks* block_multiplier(Element element) {
#if defined(__x86_64__)
  if (element == Element::kBF16 && &row_kernels() == &kAvx512Kernels &&
      __builtin_cpu_supports("avx512bf16")) {
    return multiply_blocks_in_pairs;
  }
#endif
  return arithmetic(element).multiply_blocks;
}

bool block_multiplier_is_tuned([[maybe_unused]] Element element) {
#if defined(__x86_64__)
  constexpr unsigned kAmxBf16 = 1 << 22;  // Not every compiler has a name for this feature.
  unsigned eax, ebx, ecx, edx;
  const bool has_amx = __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kAmxBf16);
  if (has_amx && element_bytes(element) == 2) return false;
#endif
  return &row_kernels() != &kPortableKernels;
}

// An output of over 32 MiB is always mapped afresh, and faulting it in by small pages takes longer
// than filling it. The advice is only a hint, so its failure does not matter.
Store prepare_output(std::byte* data, size_t bytes) {
  static std::once_flag once;
  if (bytes >= kLargeBytes) std::call_once(once, keep_freed_memory);
  const auto address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = round_up(address, kHugePage),
                  end = round_down(address + bytes, kHugePage);
  if (data != nullptr && begin < end) madvise(data + (begin - address), end - begin, MADV_HUGEPAGE);
  return bytes >= kStreamFromBytes ? Store::kStream : Store::kCached;
}

// A fresh page is zero already. Reading it maps the kernel's shared zero page, which costs neither
// memory nor the clearing of a new one; reading a used page stops at its first line.
void clear(std::byte* data, size_t bytes, Store store) {
  static constexpr std::byte kZeros[4096] = {};
  for (size_t at = 0; at < bytes; at += sizeof(kZeros)) {
    if (std::memcmp(data + at, kZeros, std::min(sizeof(kZeros), bytes - at)) == 0) continue;
    const size_t count = std::min(kHugePage, bytes - at);
    row_kernels().zero(data + at, count, store);
    at += round_up(count, sizeof(kZeros)) - sizeof(kZeros);
  }
}

}  // namespace uccl_ep::cpu
