// Owns the memory that a rank's kernels share with its peers, and decides when it may be freed.
#pragma once

#include <map>
#include <vector>

#include "proxy/endpoint.h"
#include "xla_ffi/gpu/device.h"

namespace uccl_ep::gpu {

// These are the host buffers that a process has pinned. Its ranks share them, because a range can
// be pinned only once.
using Pins = std::map<const RegisteredBuffer*, Memory>;

// This connects us to one peer. BufferLayout describes both regions, and counters are a unit apart.
struct Link {
  std::byte* inbound;   // The peer writes here, in device memory or in the host's buffer.
  std::byte* outbound;  // We write here, in the peer's memory or in the proxy's staging area.
  const std::byte* our_counters;
  std::byte* their_counters;  // This is null if commands go through the proxy.
  uint32_t source, target;    // In those commands, the two regions start at these units.
  // Only a local peer, which may be this rank itself, has these.
  std::byte *our_forward_rings, *their_forward_rings;
};

// Between two GPUs that can write each other's memory, the rings are in device buffers. For a peer
// across the network they are in device memory too, if the NICs can register it. Otherwise they are
// in a pinned host buffer: the peer's if it is on this node, and else our own, from which the proxy
// sends. A rank also has rings to itself, in its device's memory, for its own FP8 tokens.
class PeerBuffers {
 public:
  // `neighbours` are the ranks that are not reached by the network, this one included, in order.
  // If there are no others, no device buffer is made.
  PeerBuffers(Device& device, const BufferLayout& layout, uint32_t rank,
              std::vector<uint32_t> neighbours, uint64_t first_count, void* stream);

  // A neighbour in another process passes this to reach().
  const std::string& handle() const { return own_.handle; }

  // Allocates device memory for the host buffer's regions, which the endpoint tries to register.
  DeviceLanes offer_lanes();

  // These map a neighbour's device buffer, and return whether they could.
  bool reach(uint32_t peer, const PeerBuffers& theirs);
  bool reach(uint32_t peer, const std::string& handle,
             std::shared_ptr<RegisteredBuffer> their_host_buffer);

  // Chooses the link to each peer. `mutual` are the peers that have mapped us and that we have
  // mapped.
  std::vector<Link> link(const Endpoint& endpoint, const std::vector<uint32_t>& mutual, Pins& pins);

  // Call this once no kernel runs. Closing is not collective, so another process may still map our
  // device buffer. Its free is then deferred, until `deadline` at most.
  void release(Deadline deadline);

  // Returns the counters of the device buffer, if there is one.
  std::span<const std::byte> counters() const {
    return {own_.memory.get(), own_.memory ? shape_.data_offset() : 0};
  }

  // Reads a counter that `peer` advances, from a copy of counters() or else from the host's buffer.
  uint64_t heard(uint32_t peer, uint32_t channel, const std::byte* copy) const;

  // Returns the shape of the device buffer of a rank that has this many neighbours, itself
  // included.
  static constexpr BufferShape shape_for(const BufferLayout& layout, uint32_t neighbours) {
    const uint64_t regions = neighbours > 0 ? neighbours - 1 : 0;
    return {neighbours, layout.channels(),
            regions * layout.region_bytes() + layout.forwarding_bytes()};
  }

  // Counts the bytes on the device, and those on the host if any lanes are there.
  uint64_t bytes_held() const {
    return (own_.memory ? shape_.bytes() : 0) + (lanes_ ? lane_bytes() : 0) +
           (loopback_ ? loopback_bytes() : 0) + (uses_host_ ? host_->shape().bytes() : 0);
  }

 private:
  uint64_t lane_bytes() const { return layout_.data_bytes() - layout_.host_bytes(); }
  uint64_t loopback_counter_bytes() const { return layout_.channels() * kUnit; }
  uint64_t loopback_bytes() const { return loopback_counter_bytes() + layout_.region_bytes(); }
  uint32_t place_of(uint32_t rank) const;
  std::byte* device_forward_rings(std::byte* buffer) const;
  std::byte* host_forward_rings(std::byte* buffer) const;
  Link link_by_device_buffers(uint32_t peer) const;
  Link link_by_host_buffer(uint32_t peer, const std::shared_ptr<RegisteredBuffer>& theirs,
                           Pins& pins);
  std::byte* pinned(const std::shared_ptr<RegisteredBuffer>& buffer, Pins& pins);

  Device& device_;
  const BufferLayout layout_;
  const uint32_t rank_;
  const std::vector<uint32_t> neighbours_;
  const BufferShape shape_;  // A device buffer has this shape, and indexes ranks by place_of().
  Device::SharedMemory own_;
  Memory lanes_, loopback_;
  bool uses_host_ = false;  // Some lanes are on the host. Its counters may be in use regardless.
  std::map<uint32_t, Memory> reached_;
  std::vector<Memory> pins_;
  std::shared_ptr<RegisteredBuffer> host_;
};

}  // namespace uccl_ep::gpu
