// The row kernels for AVX2, with FMA and F16C.
#include "xla_ffi/cpu/isa_avx2.h"
#include "xla_ffi/cpu/rows_generic.h"

namespace uccl_ep::cpu {

constinit const RowKernels kAvx2Kernels = make_row_kernels<Avx2>("avx2");

}  // namespace uccl_ep::cpu
