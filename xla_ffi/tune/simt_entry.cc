// Makes a library of ScriptKernel for the SIMT executor, at a warp size of UCCL_EP_SIMT_WARP.
#define UCCL_EP_SIMT_SHIFT (-(ptrdiff_t{1} << 55))  // No process has memory that far up.

#include "xla_ffi/tune/script_kernel.h"

extern "C" __attribute__((visibility("default"))) void uccl_ep_script(const void* arena,
                                                                      void* shared) {
  using Kernel = uccl_ep::gpu::ScriptKernel;
  std::byte* bytes = *static_cast<std::byte* const*>(arena);
  Kernel::run({bytes, bytes - UCCL_EP_SIMT_SHIFT}, *static_cast<Kernel::Shared*>(shared));
}

extern "C" __attribute__((visibility("default"))) size_t uccl_ep_script_warp() {
  return uccl_ep::gpu::kWarpSize;
}
