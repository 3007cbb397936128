// One call's buffers, checked and ready for either kind of kernel.
#pragma once

#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "xla_ffi/protocol/double_buffering.h"
#include "xla_ffi/protocol/ragged.h"

namespace uccl_ep {

// A scatter, such as a dispatch, takes tokens to the experts' rows.
struct ScatterData {
  std::vector<TokenVectors> vectors;
  std::vector<RowOutput> outputs;
  Scalars scalars;
};

// A gather, such as a combine, sums the experts' rows back into tokens.
struct GatherData {
  // For each token, a [T, H] result sums over the token's rows and over the operands.
  struct Sum {
    std::vector<WeightedRows> operands;
    std::byte* out;
    RowType type;
  };

  std::vector<Sum> sums;
  Scalars scalars;
};

struct Operation {
  Shape shape;
  Plan plan;
  std::optional<Routing> routing;  // A scatter with this is a dispatch, and fills the plan.
  std::variant<ScatterData, GatherData, RaggedData> data;
  std::span<std::byte> scratch;
  const int32_t* position = nullptr;  // If set, it holds this device's position in the group.

  // A start writes only its ticket and, in a dispatch, `plan.ids`. Its other results are null.
  Stage stage = Stage::kWhole;
  int32_t* ticket = nullptr;  // A finish reads it.
  uint32_t form = 0;          // This is a digest of the shapes and types.
};

}  // namespace uccl_ep
