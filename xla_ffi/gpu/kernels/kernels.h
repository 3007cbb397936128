// The kernels, in one source for CUDA, HIP and the SIMT executor. Each is a struct of its
// arguments, its block's shared memory and its code.
#pragma once

#include "xla_ffi/gpu/kernels/gather.h"
#include "xla_ffi/gpu/kernels/ragged.h"
#include "xla_ffi/gpu/kernels/scatter.h"
#include "xla_ffi/gpu/kernels/steps.h"

namespace uccl_ep::gpu {
namespace {

// This runs one phase of a call. A GPU starts blocks in any order, so in the exchange they draw
// tickets, and none waits for a block that has not begun. No part of the local phase waits at all.
template <typename Mover>
struct CallKernel {
  using Arguments = Call;
  using Shared = gpu::Shared;

  UCCL_DEVICE static void run(const Call& call, Shared& shared) {
    const Block block{call, shared};
    Steps<Mover> steps(block);
    const auto tickets = static_cast<uint32_t>(call.schedule.tickets());
    for (uint32_t ticket = begin_block(block); ticket < tickets;) {
      const Step step = call.schedule.step_for(ticket);
      // The last step has no more parts than the grid has blocks, so other blocks take the rest.
      if (!steps.run(step) || ticket - step.part + step.parts == tickets) break;
      if (thread_index() == 0)
        ticket = call.phase == Phase::kLocal ? ticket + grid_blocks() : draw_ticket(block);
      ticket = broadcast(shared.block, ticket);
    }
    if (call.is_last_launch()) end_call(block);
  }
};

struct ProbeKernel {
  using Arguments = ProbeCall;
  struct Shared {
    uint32_t unused;
  };

  UCCL_DEVICE static void run(const ProbeCall& probe, Shared&) {
    if (warp_index() >= probe.warps) return;
    for (uint64_t round = 1; round <= probe.rounds; ++round) {
      if (!push(*probe.state, probe.state->setup, warp_thread() < probe.lanes, probe.command))
        return;
      for (Watchdog watchdog(*probe.state, probe.state->setup); probe.posted != nullptr;) {
        const bool posted =
            warp_thread() == 0 && load_acquire<Scope::kSystem>(probe.posted) >= round * probe.lanes;
        if (ballot(posted)) break;
        if (watchdog.wait("the proxy") != Watchdog::kGoOn) return;
      }
    }
  }
};

// Calls `body` with the struct of a kernel.
template <typename Body>
auto with_kernel(Kernel kernel, Body body) {
  switch (kernel) {
    case Kernel::kScatter:
      return body(CallKernel<Scatterer>{});
    case Kernel::kGather:
      return body(CallKernel<Gatherer>{});
    case Kernel::kRagged:
      return body(RaggedKernel{});
    default:
      return body(ProbeKernel{});
  }
}

}  // namespace
}  // namespace uccl_ep::gpu
