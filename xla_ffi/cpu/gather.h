// Rows to tokens. Each rank sums its rows of a token before it sends, and the token's own rank
// adds those partial sums in rank order.
#pragma once

#include <memory>
#include <vector>

#include "xla_ffi/cpu/exchange.h"

namespace uccl_ep::cpu {

struct GatherData {
  // [C, H] rows and their [C] weights, which are null for ones.
  struct Operand {
    const std::byte* rows;
    const std::byte* weights;
  };

  // A [T, H] result: for each token, the sum over its rows and over the operands.
  struct Sum {
    std::vector<Operand> operands;
    std::byte* out;
    RowType type;
  };

  std::vector<Sum> sums;
  Scalars scalars;
};

std::unique_ptr<Exchange> make_gather(const Turn& turn, const Shape& shape, const Plan& plan,
                                      GatherData data);

}  // namespace uccl_ep::cpu
