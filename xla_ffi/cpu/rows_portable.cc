// The row kernels in 128-bit vectors, which every 64-bit processor has. On Arm they become NEON.
#include "xla_ffi/cpu/rows_generic.h"

namespace uccl_ep::cpu {

constinit const RowKernels kPortableKernels = make_row_kernels<GenericIsa<16>>("portable");

}  // namespace uccl_ep::cpu
