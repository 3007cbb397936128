// Each handler validates its buffers, hands a call to its rank's engine and returns a future.
// jax_uccl_ep/_backends/native.py is the other side of these signatures.
#include "xla_ffi/handlers.h"

#include <cfenv>

#include "xla_ffi/cpu/gather.h"
#include "xla_ffi/group.h"
#include "xla_ffi/operands.h"
#include "xla_ffi/spare_threads.h"

namespace uccl_ep {
namespace {

using cpu::GatherData;
using cpu::ScatterData;
using cpu::Shape;
using Output = ScatterData::Output;
using Factory = decltype(cpu::Call::make);
constexpr int64_t kAny = Operands::kAny;

// A call on its way from XLA's buffers to an engine.
struct Request {
  Group& group;
  Operands operands;
  Shape shape;
  int32_t option;  // Its meaning is given with each operation.

  uint32_t ranks() const { return group.layout().ranks; }

  const int32_t* take_ids() {
    const Array ids = operands.argument(ffi::S32, kAny, kAny);
    if (ids.columns < 1 || ids.columns > INT32_MAX ||
        ids.rows * ids.columns > INT32_MAX / ranks()) {
      throw Error("a call cannot have ", ids.rows, " x ", ids.columns, " slots");
    }
    shape.tokens = static_cast<int32_t>(ids.rows);
    shape.top_k = static_cast<int32_t>(ids.columns);
    return ids.as();
  }

  Arrival* note_capacity(const Array& arrivals) {
    shape.capacity = static_cast<int32_t>(arrivals.rows);
    if (shape.capacity % shape.align != 0) throw Error("a call's capacity is not aligned");
    return arrivals.as<Arrival>();
  }

  cpu::Plan take_plan() {
    return {.ids = take_ids(),
            .arrivals = note_capacity(operands.argument(ffi::S32, kAny, 2)),
            .source_starts = operands.argument(ffi::S32, ranks() + 1).as(),
            .expert_index = operands.argument(ffi::S32, shape.capacity).as(),
            .status = operands.argument(ffi::S32).as()};
  }

  // [T, K] scalars if there are any, then [T, H] arrays, each copied to its rows.
  ScatterData take_copies(bool has_scalars) {
    ScatterData data;
    if (has_scalars) {
      const Array in = operands.payload(shape.tokens, shape.top_k);
      data.scalars = {in.data, operands.result(in.scalar_type(), shape.capacity).data,
                      scalar_size(in)};
    }
    while (operands.arguments_left() > 0) {
      const Array in = operands.payload(shape.tokens);
      data.outputs.push_back({Output::kCopy, data.vectors.size(), nullptr,
                              operands.result(in.type, shape.capacity, in.columns).data});
      data.vectors.push_back({in.data, in.row_type()});
    }
    return data;
  }

  static size_t scalar_size(const Array& scalars) {
    if (scalars.type != scalars.scalar_type()) throw Error("scalars cannot be ", scalars.type);
    return ffi::ByteWidth(scalars.type);
  }
};

// (ids, weights, *x) -> (*plan, group_sizes, demand, row weights, *rows, scratch)
// The option says whether to drop on overflow.
Factory dispatch(Request& request) {
  auto& [group, operands, shape, option] = request;
  const int32_t local_experts = shape.experts / request.ranks();
  cpu::DispatchData routing{
      .requested_ids = request.take_ids(),
      .drop = option != 0,
      .ids = operands.result(ffi::S32, shape.tokens, shape.top_k).as(),
      .arrivals = request.note_capacity(operands.result(ffi::S32, kAny, 2)),
      .source_starts = operands.result(ffi::S32, request.ranks() + 1).as(),
      .expert_index = operands.result(ffi::S32, shape.capacity).as(),
      .status = operands.result(ffi::S32).as(),
      .group_sizes = operands.result(ffi::S32, local_experts).as(),
      .demand = operands.result(ffi::S32, local_experts).as(),
      // The engine that calls this belongs to the group, which therefore still exists.
      .on_fault = [&group = request.group](const cpu::RoutingFault& fault) {
        group.report(fault);
      }};
  const ScatterData data = request.take_copies(true);
  const Array scratch = operands.result(ffi::S32, kAny);
  if (static_cast<uint64_t>(scratch.rows) <
      cpu::dispatch_scratch_words(group.layout(), shape.slots(), shape.experts)) {
    throw Error("this program was compiled for a group with fewer lanes");
  }
  routing.scratch = scratch.as();
  return [=, shape = request.shape](const cpu::Turn& turn) {
    return make_dispatch(turn, shape, routing, data);
  };
}

Factory planned(const Shape& shape, const cpu::Plan& plan, const ScatterData& data) {
  return [=](const cpu::Turn& turn) { return make_scatter(turn, shape, plan, data); };
}

Factory planned(const Shape& shape, const cpu::Plan& plan, const GatherData& data) {
  return [=](const cpu::Turn& turn) { return make_gather(turn, shape, plan, data); };
}

// (*plan, [scalars], *x) -> ([row scalars], *rows). The option says whether there are scalars.
Factory scatter(Request& request) {
  const cpu::Plan plan = request.take_plan();
  return planned(request.shape, plan, request.take_copies(request.option != 0));
}

// (*plan, x, *scales, *partners) -> (*scaled rows, *dot products). The option counts the scales.
Factory spread(Request& request) {
  auto& [group, operands, shape, scales] = request;
  const cpu::Plan plan = request.take_plan();
  const Array x = operands.payload(shape.tokens);
  ScatterData data{.vectors = {{x.data, x.row_type()}}};
  for (int32_t i = 0; i < scales; ++i) {
    data.outputs.push_back({Output::kScale, 0,
                            operands.argument(x.scalar_type(), shape.capacity).data,
                            operands.result(x.type, shape.capacity, x.columns).data});
  }
  while (operands.arguments_left() > 0) {
    data.outputs.push_back({Output::kDot, 0,
                            operands.argument(x.type, shape.capacity, x.columns).data,
                            operands.result(x.scalar_type(), shape.capacity).data});
  }
  return planned(shape, plan, data);
}

// (*plan, [row scalars], *rows) -> ([scalars], *sums). The option says whether there are scalars.
Factory gather(Request& request) {
  auto& [group, operands, shape, has_scalars] = request;
  const cpu::Plan plan = request.take_plan();
  GatherData data;
  if (has_scalars != 0) {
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
  return planned(shape, plan, data);
}

// (*plan, rows, weights, rows, weights, ...) -> one sum
Factory combine(Request& request) {
  auto& [group, operands, shape, unused] = request;
  const cpu::Plan plan = request.take_plan();
  const Array out = operands.result(Operands::kAnyType, shape.tokens, kAny);
  GatherData::Sum sum{{}, out.data, out.row_type()};
  do {
    const Array rows = operands.payload(shape.capacity, out.columns);
    if (rows.type != out.type) throw Error("cannot sum ", rows.type, " into ", out.type);
    sum.operands.push_back({rows.data, operands.argument(out.scalar_type(), shape.capacity).data});
  } while (operands.arguments_left() > 0);
  return planned(shape, plan, GatherData{.sums = {sum}});
}

ffi::Error to_xla(const std::string& error) {
  return {ffi::ErrorCode::kInternal, "jax_uccl_ep: " + error};
}

// XLA's threads flush subnormals to zero. The rest of its program must do so on ours too, or its
// results would depend on which thread happened to run it.
std::function<void(const std::string&)> completion_of(const ffi::Promise& promise) {
  std::fenv_t environment;
  std::fegetenv(&environment);
  return [=](const std::string& error) {
    run_on_spare_thread([=, promise = promise]() mutable {
      std::fesetenv(&environment);
      error.empty() ? promise.SetAvailable() : promise.SetError(to_xla(error));
    });
  };
}

auto* exchange_handler(const char* name, Factory (*parse)(Request&)) {
  return ffi::Ffi::Bind()
      .Arg<ffi::BufferR0<ffi::S32>>()
      .RemainingArgs()
      .RemainingRets()
      .Attr<std::string_view>("group")
      .Attr<std::string_view>("site")
      .Attr<int32_t>("experts")
      .Attr<int32_t>("align")
      .Attr<bool>("zero_padding")
      .Attr<int32_t>("option")
      .To([=](ffi::BufferR0<ffi::S32> position, ffi::RemainingArgs arguments,
              ffi::RemainingRets results, std::string_view key, std::string_view site,
              int32_t experts, int32_t align, bool zero_padding, int32_t option) {
        ffi::Promise promise;
        ffi::Future future(promise);
        std::shared_ptr<Group> group;
        try {
          group = find_group(key);
          if (experts < 1 || experts % group->layout().ranks != 0 || align < 1) {
            throw Error("a call cannot have ", experts, " experts aligned to ", align);
          }
          Request request{*group,
                          {arguments, results},
                          {.experts = experts, .align = align, .zero_padding = zero_padding},
                          option};
          Factory make = parse(request);
          request.operands.finish();
          const Shape& shape = request.shape;
          const std::string description = concat(
              name, "(tokens=", shape.tokens, ", top_k=", shape.top_k, ", experts=", experts,
              ", capacity=", shape.capacity, ", align=", align,
              parse == dispatch && option != 0 ? ", drop," : ",", request.operands.payloads(), ')');
          group->submit(*position.typed_data(), {cpu::Site::parse(site), description,
                                                 std::move(make), completion_of(promise)});
        } catch (const std::exception& error) {
          if (group) group->fail(error.what());  // The peers are waiting for this call.
          promise.SetError(to_xla(error.what()));
        }
        return future;
      })
      .release();
}

// (status, rank, found, limit, token) -> status. For routing that XLA's own operations computed.
ffi::Error report(ffi::BufferR1<ffi::S32> fault, ffi::ResultBufferR0<ffi::S32> status,
                  std::string_view key) {
  try {
    if (fault.element_count() != 5) throw Error("a routing fault has five fields");
    const int32_t* field = fault.typed_data();
    const std::shared_ptr<Group> group = find_group(key);
    *status->typed_data() = field[0];
    if (field[0] != kRoutingOk) {
      group->report({static_cast<RoutingStatus>(field[0]), field[1], field[2], field[3], field[4]});
    }
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return to_xla(error.what());
  }
}

XLA_FFI_DEFINE_HANDLER(kReport, report,
                       ffi::Ffi::Bind()
                           .Arg<ffi::BufferR1<ffi::S32>>()
                           .Ret<ffi::BufferR0<ffi::S32>>()
                           .Attr<std::string_view>("group"));

// XLA wants a plain function for each operation.
template <Factory (*kParse)(Request&)>
std::pair<std::string, void*> entry(const char* name) {
  static auto* const handler = exchange_handler(name, kParse);
  XLA_FFI_Handler* function = [](XLA_FFI_CallFrame* frame) { return handler->Call(frame); };
  return {name, reinterpret_cast<void*>(function)};
}

}  // namespace

std::map<std::string, void*> cpu_handlers() {
  return {entry<dispatch>("dispatch"), entry<scatter>("scatter"),
          entry<spread>("spread"),     entry<gather>("gather"),
          entry<combine>("combine"),   {"report", reinterpret_cast<void*>(kReport)}};
}

}  // namespace uccl_ep
