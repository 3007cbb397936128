// Defines jax_uccl_ep._native, with its handlers and buffer sizes. Its types are in _native.pyi.
#include "xla_ffi/cpu/exchange.h"
#include "xla_ffi/cpu/processor.h"
#include "xla_ffi/ffi/handlers.h"
#include "xla_ffi/gpu/arguments.h"
#include "xla_ffi/gpu/peer_buffers.h"
#include "xla_ffi/protocol/site.h"
#include "xla_ffi/python/bindings.h"

namespace uccl_ep {
namespace {

// Raise this with every change to the bindings or to the handlers' signatures.
constexpr int kAbiVersion = 15;

void bind_layout(nb::module_& module) {
  nb::class_<BufferLayout>(module, "BufferLayout")
      .def(
          "__init__",
          [](BufferLayout* layout, uint32_t ranks, uint32_t lanes, bool staged,
             uint64_t buffer_bytes, const std::vector<std::vector<uint32_t>>& hosts) {
            new (layout) BufferLayout{ranks, lanes, staged, buffer_bytes, Hosts::count(hosts)};
          },
          "ranks"_a, "lanes"_a, "staged"_a, "buffer_bytes"_a, "hosts"_a)
      .def_prop_ro("has_forwarders",
                   [](const BufferLayout& layout) { return layout.forwarding.any(); })
      .def_ro("buffer_bytes", &BufferLayout::buffer_bytes)
      .def_ro("lanes", &BufferLayout::lanes)
      .def_prop_ro("lane_bytes", &BufferLayout::lane_bytes)
      .def_prop_ro(
          "registered_bytes",
          [](const BufferLayout& layout) {
            return BufferShape{layout.ranks, layout.channels(), layout.data_bytes()}.bytes();
          })
      .def_prop_ro(
          "regions_bytes",
          [](const BufferLayout& layout) { return layout.regions() * layout.region_bytes(); })
      .def_prop_ro("loopback_bytes",
                   [](const BufferLayout& layout) {
                     return layout.channels() * kUnit + layout.region_bytes();
                   })
      .def("device_buffer_bytes",
           [](const BufferLayout& layout, uint32_t local_ranks) {
             return gpu::PeerBuffers::shape_for(layout, local_ranks).bytes();
           })
      .def("buffer_bytes_for", &BufferLayout::buffer_bytes_for)
      .def(
          "layout_words",
          [](const BufferLayout& layout, int32_t tokens, int32_t experts) {
            return gpu::layout_words(layout, {.tokens = tokens, .experts = experts});
          },
          "tokens"_a, "experts"_a)
      .def(
          "scratch_bytes",
          [](const BufferLayout& layout, int32_t tokens, int32_t top_k, int32_t experts,
             int32_t capacity, bool forwarded, bool dispatch, bool on_device) -> uint64_t {
            const Shape shape{tokens, top_k, experts, capacity, 1, true, forwarded};
            if (on_device)
              return gpu::scratch_bytes(layout, shape,
                                        dispatch ? gpu::Call::kDispatch : gpu::Call::kScatter);
            return dispatch ? 4 * cpu::dispatch_scratch_words(layout, shape.slots(), experts) : 0;
          },
          "tokens"_a, "top_k"_a, "experts"_a, "capacity"_a, "forwarded"_a, "dispatch"_a,
          "on_device"_a)
      .def("ragged_scratch_bytes", [](const BufferLayout& layout) {
        return gpu::scratch_bytes(layout, {.top_k = 1}, gpu::Call::kRagged);
      });
  module.def("record_bytes", [](uint64_t top_k, bool routed, uint64_t scalar_bytes,
                                const std::vector<uint64_t>& vector_bytes) {
    RecordLayout record(top_k, routed, scalar_bytes);
    for (uint64_t bytes : vector_bytes) record.add_vector(bytes);
    return record.bytes;
  });
  module.def("fp8_bytes", [](size_t channels) { return Fp8Row{channels}.bytes(); });
  module.attr("DEFAULT_SILENCE") = kDefaultSilence.count();
  module.attr("MAX_RANKS") = kMaxRanks;
  module.attr("MAX_DEVICE_ARRAYS") = gpu::kMaxArrays;
  module.attr("MAX_BLOCK_THREADS") = gpu::kMaxThreads;
  module.attr("MAX_DEVICE_RECORD_BYTES") = gpu::kMaxRecordBytes;
  module.attr("MAX_LANES") = BufferLayout::kMaxLanes;
  module.attr("MAX_BUFFER_BYTES") = kMaxRegisteredBytes / 2;
  module.attr("CHANGED_OPERANDS_TICKET") = kChangedOperandsTicket;
  module.attr("SITE_NAME_CHARS") = Site::kNameChars;
  module.attr("SITE_NUMBER_CHARS") = Site::kNumberChars;
  module.attr("SITE_SOURCE_CHARS") = Site::kSourceChars;
}

}  // namespace

}  // namespace uccl_ep

NB_MODULE(_native, module) {
  using namespace uccl_ep;
  nb::set_leak_warnings(false);  // JAX's caches keep groups alive until the process ends.
  module.attr("ABI_VERSION") = kAbiVersion;
  module.attr("PROTOCOL_VERSION") = kProtocolVersion;
  module.def("cpu_kernels", [] {
    try {
      return cpu::row_kernels().name;
    } catch (const Error& error) {
      throw nb::value_error(error.what());  // JAX_UCCL_EP_CPU_KERNELS names none of them.
    }
  });
  nb::enum_<Target>(module, "Target")
      .value("CPU", Target::kCpu)
      .value("GPU", Target::kGpu)
      .value("GPU_GRAPH", Target::kGpuGraph);
  module.def("handlers", [](Target target) {
    nb::dict capsules;
    for (const auto& [name, handler] : handlers(target))
      capsules[name.c_str()] = nb::capsule(handler);
    return capsules;
  });
  module.def("grouped_matmul_handler", [] { return nb::capsule(grouped_matmul_handler()); });
  module.def("grouped_outer_handler", [] { return nb::capsule(grouped_outer_handler()); });
  module.def("block_product_is_tuned", [](bool is_16_bit) {
    return cpu::block_multiplier_is_tuned(is_16_bit ? Element::kBF16 : Element::kF32);
  });
  bind_layout(module);
  bind_hardware(module);
  bind_tuning(module);
  bind_group(module);
  bind_process(module);
  bind_testing(module);
}
