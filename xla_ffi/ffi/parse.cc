// Reads each operation's operands and results, in the order that the Python backend lists them.
//
// The rank's position and, in a finish, the ticket come before the operands that are listed below.
// A scratch buffer comes before the results. A start's only other results are its ticket and, in a
// dispatch, the ids.
#include "xla_ffi/ffi/parse.h"

#include "xla_ffi/ffi/operands.h"

namespace uccl_ep {
namespace {

constexpr int64_t kAny = Operands::kAny;
constexpr const char* kWires[] = {"", " fp8", " fp8 with powers of two"};  // One for each Wire.

// This holds a call while its buffers are read into an Operation.
struct Request {
  uint32_t ranks;
  Operands& operands;
  Shape shape;
  const Attributes& attributes;  // The meaning of its `option` is given with each operation.

  int32_t* take_ids() {
    const Array ids = operands.argument(ffi::S32, kAny, kAny);
    if (ids.columns < 1 || ids.columns > INT32_MAX || ids.rows * ids.columns > INT32_MAX / ranks) {
      throw Error("a call cannot have ", ids.rows, " x ", ids.columns, " slots");
    }
    shape.tokens = static_cast<int32_t>(ids.rows);
    shape.top_k = static_cast<int32_t>(ids.columns);
    return ids.as();
  }

  // `take` takes an argument or a result. Any layout shares an array with the sources' starts.
  template <typename Take>
  Plan plan_from(int32_t* ids, Take take) {
    const Array arrivals = take(shape.capacity, 2), starts = take(kAny);
    if (starts.rows != kAny && starts.rows <= ranks) throw Error("a plan lacks some ranks");
    const uint64_t layout_words = starts.rows == kAny ? 0 : starts.rows - (ranks + 1);
    return {.ids = ids,
            .arrivals = arrivals.as<Arrival>(),
            .source_starts = starts.as() + layout_words,
            .expert_index = take(shape.capacity).as(),
            .status = take().as(),
            .layout = starts.as(),
            .layout_words = layout_words};
  }

  Plan take_plan() {
    return plan_from(take_ids(),
                     [&](auto... sizes) { return operands.argument(ffi::S32, sizes...); });
  }

  // Takes the optional [tokens, top_k] scalars and then the [tokens, hidden] arrays of a scatter.
  ScatterData take_copies(bool has_scalars) {
    ScatterData data;
    if (has_scalars) {
      const Array in = operands.payload(shape.tokens, shape.top_k);
      data.scalars = {in.data, operands.result(in.scalar_type(), shape.capacity).data,
                      scalar_size(in)};
    }
    while (operands.arguments_left() > 0) {
      const Array in = operands.payload(shape.tokens);
      const auto vector = static_cast<uint32_t>(data.vectors.size());
      const auto add = [&](RowOutput::Kind kind, ffi::DataType type, int64_t columns) {
        data.outputs.push_back(
            {kind, vector, nullptr, operands.result(type, shape.capacity, columns).data});
      };
      const bool quantised = vector < 63 && attributes.quantised >> vector & 1;
      if (quantised && in.scalar_type() != ffi::F32) throw Error("cannot quantise ", in.type);
      data.vectors.push_back(
          {in.data, in.row_type(), quantised ? Wire(attributes.wire) : Wire::kAsItIs});
      if (data.vectors.back().wire != Wire::kAsItIs && attributes.keep) {
        add(RowOutput::kCodes, ffi::F8E4M3FN, in.columns);
        add(RowOutput::kScales, ffi::F32, in.row_type().as_fp8().scales_bytes() / 4);
      } else {
        add(RowOutput::kCopy, in.type, in.columns);
      }
    }
    return data;
  }

  static size_t scalar_size(const Array& scalars) {
    if (scalars.type != scalars.scalar_type()) throw Error("scalars cannot be ", scalars.type);
    return ffi::ByteWidth(scalars.type);
  }
};

// (ids, weights, *x) -> (*plan, group_sizes, demand, capacity_needed, row weights, *rows)
// The option says whether to drop on overflow. Rows that are kept as FP8 are two results each.
Operation dispatch(Request& request) {
  auto& [ranks, operands, shape, attributes] = request;
  const int32_t* requested_ids = request.take_ids();
  int32_t* ids = operands.result(ffi::S32, shape.tokens, shape.top_k).as();
  if (Stage(attributes.stage) == Stage::kStart) operands.end_results();
  const Plan plan = request.plan_from(
      ids, [&](auto... sizes) { return request.operands.result(ffi::S32, sizes...); });
  const Routing routing{.requested_ids = requested_ids,
                        .drop = attributes.option != 0,
                        .group_sizes = operands.result(ffi::S32, shape.experts / ranks).as(),
                        .demand = operands.result(ffi::S32, shape.experts / ranks).as(),
                        .capacity_needed = operands.result(ffi::S32).as()};
  return {shape, plan, routing, request.take_copies(true)};
}

// (*plan, [scalars], *x) -> ([row scalars], *rows). The option says whether there are scalars.
Operation scatter(Request& request) {
  const Plan plan = request.take_plan();
  return {request.shape, plan, {}, request.take_copies(request.attributes.option != 0)};
}

// (*plan, x, *scales, *partners) -> (*scaled rows, *dot products). The option counts the scales.
Operation spread(Request& request) {
  auto& [ranks, operands, shape, attributes] = request;
  const Plan plan = request.take_plan();
  const Array x = operands.payload(shape.tokens);
  ScatterData data{.vectors = {{x.data, x.row_type()}}};
  for (int32_t i = 0; i < attributes.option; ++i) {
    data.outputs.push_back({RowOutput::kScale, 0,
                            operands.argument(x.scalar_type(), shape.capacity).data,
                            operands.result(x.type, shape.capacity, x.columns).data});
  }
  while (operands.arguments_left() > 0) {
    data.outputs.push_back({RowOutput::kDot, 0,
                            operands.argument(x.type, shape.capacity, x.columns).data,
                            operands.result(x.scalar_type(), shape.capacity).data});
  }
  return {shape, plan, {}, data};
}

// (*plan, [row scalars], *rows) -> ([scalars], *sums). The option says whether there are scalars.
Operation gather(Request& request) {
  auto& [ranks, operands, shape, attributes] = request;
  const Plan plan = request.take_plan();
  GatherData data;
  if (attributes.option != 0) {
    const Array in = operands.payload(shape.capacity, 1);
    data.scalars = {in.data, operands.result(in.type, shape.tokens, shape.top_k).data,
                    Request::scalar_size(in)};
  }
  while (operands.arguments_left() > 0) {
    const Array rows = operands.payload(shape.capacity);
    rows.scalar_type();  // Refuses rows that cannot be summed.
    data.sums.push_back({{{rows.data, nullptr}},
                         operands.result(rows.type, shape.tokens, rows.columns).data,
                         rows.row_type()});
  }
  return {shape, plan, {}, data};
}

// (*plan, rows, weights, rows, weights, ...) -> one sum
Operation combine(Request& request) {
  auto& [ranks, operands, shape, attributes] = request;
  const Plan plan = request.take_plan();
  Array rows = operands.payload(shape.capacity);
  const Array out = operands.result(rows.type, shape.tokens, rows.columns);
  GatherData::Sum sum{{}, out.data, out.row_type()};
  for (;; rows = operands.payload(shape.capacity, out.columns)) {
    if (rows.type != out.type) throw Error("cannot sum ", rows.type, " into ", out.type);
    sum.operands.push_back({rows.data, operands.argument(out.scalar_type(), shape.capacity).data});
    if (operands.arguments_left() == 0) break;
  }
  return {shape, plan, {}, GatherData{.sums = {sum}}};
}

// (operand, output, table, fault) -> output, in the same buffer
Operation ragged(Request& request) {
  auto& [ranks, operands, shape, attributes] = request;
  const Array in = operands.payload(kAny),
              out = operands.argument(in.type, shape.capacity, in.columns);
  const Array table = operands.argument(ffi::S32, 4 * int64_t{ranks}, kAny);
  const Array fault = operands.argument(ffi::S32, RoutingFault::kFields);
  const bool in_place = operands.result(in.type, out.rows, out.columns).data == out.data;
  if ((!in_place && out.rows * out.columns > 0) || table.columns < 1 || table.columns > INT32_MAX ||
      shape.forwarded || Stage(attributes.stage) != Stage::kWhole) {
    throw Error("a ragged all-to-all has invalid operands or attributes");
  }
  shape.top_k = 1;
  const RaggedData data{.in = in.data,
                        .out = out.data,
                        .row_bytes = in.row_type().bytes,
                        .in_rows = static_cast<uint32_t>(in.rows),
                        .out_rows = static_cast<uint32_t>(out.rows),
                        .ranks = ranks,
                        .slices = static_cast<uint32_t>(table.columns),
                        .table = table.as(),
                        .fault = fault.as()};
  return {shape, {}, {}, data};
}

std::string describe(OperationKind kind, const Operation& operation, const Attributes& attributes,
                     const Operands& operands) {
  const Shape& shape = operation.shape;
  if (const auto* data = std::get_if<RaggedData>(&operation.data)) {
    return concat(kOperationNames[kind], "(slices=", data->slices, ", output rows=", data->out_rows,
                  ',', operands.payloads(), ')');
  }
  return concat(kOperationNames[kind], "(tokens=", shape.tokens, ", top_k=", shape.top_k,
                ", experts=", shape.experts, ", capacity=", shape.capacity, ", align=", shape.align,
                kind == kDispatch && attributes.option != 0 ? ", drop," : ",",
                shape.forwarded ? " high_throughput," : "", operands.payloads(),
                kWires[attributes.wire], ')');
}

}  // namespace

Call parse_call(OperationKind kind, uint32_t ranks, const Attributes& attributes,
                ffi::RemainingArgs arguments, ffi::RemainingRets results) {
  const Shape given{.experts = attributes.experts,
                    .capacity = attributes.capacity,
                    .align = attributes.align,
                    .zero_padding = attributes.zero_padding,
                    .forwarded = attributes.forwarded};
  const auto stage = Stage(attributes.stage);
  if (given.experts < 1 || given.experts % ranks != 0 || given.align < 1 || given.capacity < 0 ||
      given.capacity % given.align != 0 || stage > Stage::kFinish ||
      static_cast<uint32_t>(attributes.wire) >= std::size(kWires) ||
      (kind != kDispatch && attributes.quantised)) {
    throw Error("a call has invalid attributes");
  }
  const std::optional<Site> site = Site::parse(attributes.site);
  if (!site) {
    throw Error(
        "XLA compiled this program without the pass that numbers its calls, so ranks that run "
        "different calls could not tell: install the GPU plugin that matches this version of jax, "
        "and clear JAX's persistent compilation cache");
  }
  Operands operands(arguments, results);
  const int32_t* position = operands.argument(ffi::S32).as();
  const Array scratch = operands.result(ffi::S32, kAny);
  int32_t* ticket = stage == Stage::kWhole   ? nullptr
                    : stage == Stage::kStart ? operands.result(ffi::S32).as()
                                             : operands.argument(ffi::S32).as();
  if (stage == Stage::kStart && kind != kDispatch) operands.end_results();
  Request request{ranks, operands, given, attributes};
  constexpr Operation (*kParsers[])(Request&) = {dispatch, scatter, spread,
                                                 gather,   combine, ragged};
  Operation operation = kParsers[kind](request);
  operands.finish();

  std::string description = describe(kind, operation, attributes, operands);
  operation.scratch = {scratch.data, scratch.rows * sizeof(int32_t)};
  operation.position = position;
  operation.stage = stage;
  operation.ticket = ticket;
  operation.form = Signature::of(0, description.data(), description.size()).digest;
  return {.site = *site,
          .description = std::move(description),
          .operation = std::move(operation),
          .source = std::string(Site::source_in(attributes.site))};
}

}  // namespace uccl_ep
