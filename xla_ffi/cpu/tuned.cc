// Loading tuned kernels, and choosing among them.
#include "xla_ffi/cpu/tuned.h"

#include <dlfcn.h>

#include <algorithm>

#include "proxy/error.h"
#include "xla_ffi/cpu/processor.h"

namespace uccl_ep::cpu {
namespace {

template <typename Function>
Function* choose(std::span<const TunedKernel> tuned, Tunable kernel, RowType type,
                 const Shape& shape, Function* chosen) {
  double nearest = 2;
  for (const TunedKernel& one : tuned) {
    const bool any_element = kernel == Tunable::kExpand;
    if (one.kernel != kernel || one.top_k != shape.top_k || one.type.bytes != type.bytes ||
        !(any_element || one.type.element == type.element)) {
      continue;
    }
    const auto [fewer, more] = std::minmax(one.tokens, shape.tokens);
    if (more > nearest * fewer) continue;
    nearest = static_cast<double>(more) / fewer;
    chosen = reinterpret_cast<Function*>(one.function);
  }
  return chosen;
}

}  // namespace

void* load_tuned(const std::string& path, Tunable kernel) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* function = library ? dlsym(library, kTunedSymbols[static_cast<int>(kernel)]) : nullptr;
  if (function == nullptr) throw Error(dlerror());
  return function;
}

Sum* choose_sum(std::span<const TunedKernel> tuned, RowType type, const Shape& shape) {
  return choose(tuned, Tunable::kCombine, type, shape, arithmetic(type.element).sum);
}

Expand* choose_expand(std::span<const TunedKernel> tuned, size_t bytes, const Shape& shape) {
  return choose(tuned, Tunable::kExpand, {bytes}, shape, row_kernels().expand);
}

Quantise* choose_quantise(std::span<const TunedKernel> tuned, RowType type, const Shape& shape) {
  return choose(tuned, Tunable::kQuantize, type, shape, arithmetic(type.element).quantise);
}

}  // namespace uccl_ep::cpu
