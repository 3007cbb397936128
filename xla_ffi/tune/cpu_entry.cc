// Makes a library of one header in xla_ffi/cpu/tunable/, for which a candidate may stand in.
//
// UCCL_EP_TUNABLE is a Tunable, as a number, and UCCL_EP_ELEMENT an Element. UCCL_EP_ISA_BYTES is
// the width of a vector in the shipped kernels.
#include "xla_ffi/cpu/formats.h"

#if UCCL_EP_ISA_BYTES == 64
#include "xla_ffi/cpu/isa_avx512.h"
using ChosenIsa = uccl_ep::cpu::Avx512;
#elif UCCL_EP_ISA_BYTES == 32
#include "xla_ffi/cpu/isa_avx2.h"
using ChosenIsa = uccl_ep::cpu::Avx2;
#else
using ChosenIsa = uccl_ep::cpu::GenericIsa<16>;
#endif

#if UCCL_EP_ELEMENT == 0
using ChosenFormat = uccl_ep::cpu::Float16<ChosenIsa>;
#elif UCCL_EP_ELEMENT == 1
using ChosenFormat = uccl_ep::cpu::BFloat16<ChosenIsa>;
#else
using ChosenFormat = uccl_ep::cpu::Native<ChosenIsa, float>;
#endif

#define UCCL_EP_EXPORT extern "C" __attribute__((visibility("default")))

#if UCCL_EP_TUNABLE == 0
#include "xla_ffi/cpu/tunable/combine.h"
UCCL_EP_EXPORT void uccl_ep_combine_v1(std::byte* out, const uccl_ep::cpu::Term* terms,
                                       size_t count, size_t bytes, uccl_ep::cpu::Store store) {
  uccl_ep::cpu::sum<ChosenIsa, ChosenFormat>(out, terms, count, bytes, store);
}
#elif UCCL_EP_TUNABLE == 1
#include "xla_ffi/cpu/tunable/expand.h"
UCCL_EP_EXPORT void uccl_ep_expand_v1(std::byte* const* outs, size_t count, const std::byte* in,
                                      size_t bytes, uccl_ep::cpu::Store store) {
  uccl_ep::cpu::expand<ChosenIsa>(outs, count, in, bytes, store);
}
#else
#include "xla_ffi/cpu/tunable/quantize.h"
UCCL_EP_EXPORT void uccl_ep_quantize_v1(std::byte* out, const std::byte* in, uccl_ep::Fp8Row row,
                                        uccl_ep::Wire wire) {
  uccl_ep::cpu::quantise<ChosenIsa, ChosenFormat>(out, in, row, wire);
}
#endif
