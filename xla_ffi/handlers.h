// The XLA FFI handlers for the CPU platform.
#pragma once

#include <map>
#include <string>

namespace uccl_ep {

// Each XLA_FFI_Handler, by the name of its operation.
std::map<std::string, void*> cpu_handlers();

}  // namespace uccl_ep
