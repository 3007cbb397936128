// A CPU handler hands its call to the rank's engine and returns a future. A GPU handler launches
// the call's kernels on XLA's stream.
#include "xla_ffi/ffi/handlers.h"

#include <cfenv>

#include "xla_ffi/ffi/parse.h"
#include "xla_ffi/runtime/registry.h"
#include "xla_ffi/runtime/spare_threads.h"

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(
    uccl_ep::Attributes, StructMember<std::string_view>("group"),
    StructMember<std::string_view>("site"), StructMember<int32_t>("experts"),
    StructMember<int32_t>("capacity"), StructMember<int32_t>("align"),
    StructMember<bool>("zero_padding"), StructMember<bool>("forwarded"),
    StructMember<int32_t>("option"), StructMember<int32_t>("stage"), StructMember<int32_t>("wire"),
    StructMember<int64_t>("quantised"), StructMember<bool>("keep"));

namespace uccl_ep {
namespace {

namespace ffi = xla::ffi;

ffi::Error to_xla(const std::string& error) {
  return {ffi::ErrorCode::kInternal, "jax_uccl_ep: " + error};
}

// XLA's threads flush subnormals to zero. The rest of its program must do so on ours too, or its
// results would depend on which thread happened to run it.
std::function<void(const std::string&)> completion_of(const ffi::Promise& promise) {
  std::fenv_t environment;
  std::fegetenv(&environment);
  return [=, handler = std::this_thread::get_id()](const std::string& error) {
    auto settle = [error, promise = promise]() mutable {
      error.empty() ? promise.SetAvailable() : promise.SetError(to_xla(error));
    };
    // Inside the handler XLA does not have the future yet, so settling it runs none of XLA's work.
    if (std::this_thread::get_id() == handler) return settle();
    run_on_spare_thread([=]() mutable {
      std::fesetenv(&environment);
      settle();
    });
  };
}

// Parses a call and passes it to `run`. Returns the error if either fails.
template <typename Run>
std::optional<ffi::Error> handle(OperationKind kind, const Attributes& attributes,
                                 ffi::RemainingArgs arguments, ffi::RemainingRets results,
                                 Run run) {
  std::shared_ptr<Group> group;
  try {
    group = Registry::instance().find(attributes.group);
    run(*group, parse_call(kind, group->layout().ranks, attributes, arguments, results));
    return std::nullopt;
  } catch (const std::exception& error) {
    if (group) group->fail(error.what());  // The peers are waiting for this call.
    return to_xla(error.what());
  }
}

auto bind_call() { return ffi::Ffi::Bind().Attrs<Attributes>().RemainingArgs().RemainingRets(); }

ffi::Ffi* cpu_handler(OperationKind kind) {
  return bind_call()
      .Ctx<ffi::RunId>()
      .To([=](Attributes attributes, ffi::RemainingArgs arguments, ffi::RemainingRets results,
              ffi::RunId run) {
        ffi::Promise promise;
        ffi::Future future(promise);
        const auto error =
            handle(kind, attributes, arguments, results, [&](Group& group, Call call) {
              const int32_t position = *call.operation.position;
              call.run_id = static_cast<uint32_t>(run.run_id);
              call.complete = completion_of(promise);
              group.submit(position, std::move(call));
            });
        if (error) promise.SetError(*error);
        return future;
      })
      .release();
}

// The position is in device memory, so the rank is found by its device, and a kernel checks that.
ffi::Ffi* gpu_handler(OperationKind kind, std::initializer_list<ffi::Traits> traits) {
  const bool capturable = traits.size() > 0;
  return bind_call()
      .Ctx<ffi::PlatformStream<void*>>()
      .Ctx<ffi::DeviceOrdinal>()
      .To(
          [=](Attributes attributes, ffi::RemainingArgs arguments, ffi::RemainingRets results,
              void* stream, int32_t ordinal) {
            const auto launch = [&](Group& group, const Call& call) {
              group.launch(ordinal, call, stream, capturable);
            };
            return handle(kind, attributes, arguments, results, launch)
                .value_or(ffi::Error::Success());
          },
          traits)
      .release();
}

// Reports a fault in a routing that XLA's own operations computed, and returns its status. The
// operand is (status, rank, found, limit, token).
ffi::Error report(ffi::BufferR1<ffi::S32> fault, ffi::ResultBufferR0<ffi::S32> status,
                  std::string_view key) {
  try {
    if (fault.element_count() != RoutingFault::kFields)
      throw Error("a routing fault has five fields");
    const int32_t* field = fault.typed_data();
    const std::shared_ptr<Group> group = Registry::instance().find(key);
    *status->typed_data() = field[0];
    if (field[0] != kRoutingOk) group->report(RoutingFault::from_fields(field));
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
template <Target kTarget, OperationKind kKind>
std::pair<std::string, void*> entry() {
  static ffi::Ffi* const handler = kTarget == Target::kCpu ? cpu_handler(kKind)
                                   : kTarget == Target::kGpu
                                       ? gpu_handler(kKind, {})
                                       : gpu_handler(kKind, {ffi::Traits::kCmdBufferCompatible});
  XLA_FFI_Handler* function = [](XLA_FFI_CallFrame* frame) { return handler->Call(frame); };
  return {kOperationNames[kKind], reinterpret_cast<void*>(function)};
}

template <Target kTarget>
std::map<std::string, void*> exchanges() {
  return {entry<kTarget, kDispatch>(), entry<kTarget, kScatter>(), entry<kTarget, kSpread>(),
          entry<kTarget, kGather>(),   entry<kTarget, kCombine>(), entry<kTarget, kRagged>()};
}

}  // namespace

std::map<std::string, void*> handlers(Target target) {
  if (target == Target::kGpu) return exchanges<Target::kGpu>();
  if (target == Target::kGpuGraph) return exchanges<Target::kGpuGraph>();
  auto all = exchanges<Target::kCpu>();
  all["report"] = reinterpret_cast<void*>(kReport);
  return all;
}

}  // namespace uccl_ep
