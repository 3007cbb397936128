// Declares the handlers that XLA's custom calls enter the library through.
#pragma once

#include <map>
#include <string>

namespace uccl_ep {

enum class Target {
  kCpu,
  kGpu,       // This serves CUDA and ROCm alike, because the group holds the vendor's library.
  kGpuGraph,  // XLA may also capture these launches in a graph.
};

// Returns each XLA_FFI_Handler by the name of its operation.
std::map<std::string, void*> handlers(Target target);

// Returns the handler of the CPU's grouped matmul. It multiplies rows [capacity, in] by matrices
// [experts, in, out], or [experts, out, in] if transposed, given each expert's number of rows.
void* grouped_matmul_handler();

// Returns the handler of its gradient for the matrices, from rows [capacity, in], rows
// [capacity, out] and each expert's number of rows.
void* grouped_outer_handler();

}  // namespace uccl_ep
