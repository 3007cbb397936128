// The row kernels for AVX-512 F and BW.
#include "xla_ffi/cpu/isa_avx512.h"
#include "xla_ffi/cpu/rows_generic.h"

namespace uccl_ep::cpu {

constinit const RowKernels kAvx512Kernels = make_row_kernels<Avx512>("avx512");

}  // namespace uccl_ep::cpu
