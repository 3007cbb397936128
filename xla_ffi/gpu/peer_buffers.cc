// Allocates and maps device buffers, and chooses a Link for each peer.
#include "xla_ffi/gpu/peer_buffers.h"

#include <algorithm>
#include <thread>

#include "xla_ffi/gpu/deferred_frees.h"

namespace uccl_ep::gpu {

PeerBuffers::PeerBuffers(Device& device, const BufferLayout& layout, uint32_t rank,
                         std::vector<uint32_t> neighbours, uint64_t first_count, void* stream)
    : device_(device),
      layout_(layout),
      rank_(rank),
      neighbours_(std::move(neighbours)),
      shape_(shape_for(layout, neighbours_.size())) {
  const auto set_counters = [&](std::byte* memory, size_t bytes) {
    const std::vector<uint64_t> counters(bytes / sizeof(uint64_t), first_count);
    device.copy(memory, counters.data(), bytes, stream);
    device.wait(stream);
  };
  if (layout.ranks > 1) {
    loopback_ = device.allocate(loopback_bytes());
    set_counters(loopback_.get(), loopback_counter_bytes());
  }
  if (neighbours_.size() < 2) return;
  DeferredFrees::instance().free_buffers();
  own_ = device.allocate_shared(shape_.bytes());
  set_counters(own_.memory.get(), shape_.data_offset());
}

DeviceLanes PeerBuffers::offer_lanes() {
  const Device::SharedMemory shared = device_.allocate_shared(lane_bytes());
  lanes_ = shared.memory;
  return device_.expose(shared, lane_bytes());
}

bool PeerBuffers::reach(uint32_t peer, const PeerBuffers& theirs) {
  if (!own_.memory || !theirs.own_.memory || !device_.reach(theirs.device_)) return false;
  reached_[peer] = theirs.own_.memory;
  return true;
}

bool PeerBuffers::reach(uint32_t peer, const std::string& handle,
                        std::shared_ptr<RegisteredBuffer> their_host_buffer) {
  Memory opened = own_.memory ? device_.open(handle) : nullptr;
  if (!opened) return false;
  their_host_buffer->borrowers().fetch_add(1, std::memory_order_relaxed);
  std::byte* const address = opened.get();
  reached_[peer] = {address, [opened = std::move(opened),
                              buffer = std::move(their_host_buffer)](std::byte*) mutable {
                      opened.reset();
                      buffer->borrowers().fetch_sub(1, std::memory_order_release);
                    }};
  return true;
}

std::vector<Link> PeerBuffers::link(const Endpoint& endpoint, const std::vector<uint32_t>& mutual,
                                    Pins& pins) {
  host_ = endpoint.buffer();
  std::erase_if(reached_,
                [&](const auto& entry) { return !std::ranges::count(mutual, entry.first); });
  const Rdma* rdma = endpoint.rdma();
  if (!rdma || rdma->registration().method == Rdma::Registration::kHost) lanes_.reset();
  for (uint32_t peer = 0; peer < layout_.ranks; ++peer) {
    uses_host_ |= peer != rank_ && !reached_.contains(peer) && (endpoint.direct(peer) || !lanes_);
  }
  std::vector<Link> links(layout_.ranks);
  for (uint32_t peer = 0; peer < layout_.ranks; ++peer) {
    if (peer == rank_) continue;
    links[peer] = reached_.contains(peer) ? link_by_device_buffers(peer)
                                          : link_by_host_buffer(peer, endpoint.direct(peer), pins);
  }
  if (std::byte* const counters = loopback_.get()) {
    std::byte* const region = counters + loopback_counter_bytes();
    links[rank_] = {region, region, counters, counters};
  }
  if (layout_.forwarding.any()) {
    std::byte* forwarding = own_.memory ? device_forward_rings(own_.memory.get())
                                        : host_forward_rings(pinned(host_, pins));
    links[rank_].our_forward_rings = links[rank_].their_forward_rings = forwarding;
  }
  return links;
}

std::byte* PeerBuffers::device_forward_rings(std::byte* buffer) const {
  return buffer + shape_.bytes() - layout_.forwarding_bytes();
}

std::byte* PeerBuffers::host_forward_rings(std::byte* buffer) const {
  return buffer + host_->shape().data_offset() + layout_.forwarding_offset();
}

// Both ranks have the same neighbours, so their buffers have one shape and one order of ranks.
Link PeerBuffers::link_by_device_buffers(uint32_t peer) const {
  std::byte *ours = own_.memory.get(), *theirs = reached_.at(peer).get();
  const uint32_t us = place_of(rank_), them = place_of(peer);
  const auto offset_of = [&](uint64_t region) {
    return shape_.data_offset() + region * layout_.region_bytes();
  };
  return {.inbound = ours + offset_of(layout_.inbound(us, them)),
          .outbound = theirs + offset_of(layout_.inbound(them, us)),
          .our_counters = ours + shape_.counter_offset(them, 0),
          .their_counters = theirs + shape_.counter_offset(us, 0),
          .our_forward_rings = device_forward_rings(ours),
          .their_forward_rings = device_forward_rings(theirs)};
}

Link PeerBuffers::link_by_host_buffer(uint32_t peer,
                                      const std::shared_ptr<RegisteredBuffer>& theirs, Pins& pins) {
  const BufferShape& shape = host_->shape();
  const uint64_t inbound = layout_.offset_of(layout_.inbound(rank_, peer));
  const uint64_t target = layout_.offset_of(layout_.inbound(peer, rank_));
  std::byte* ours = pinned(host_, pins);
  const std::byte* our_counters = ours + shape.counter_offset(peer, 0);
  if (theirs) {
    std::byte* base = pinned(theirs, pins);
    return {.inbound = ours + shape.data_offset() + inbound,
            .outbound = base + shape.data_offset() + target,
            .our_counters = our_counters,
            .their_counters = base + shape.counter_offset(rank_, 0),
            .our_forward_rings = host_forward_rings(ours),
            .their_forward_rings = host_forward_rings(base)};
  }
  const auto address_of = [&](uint64_t offset) {
    return lanes_ ? lanes_.get() + (offset - layout_.host_bytes())
                  : ours + shape.data_offset() + offset;
  };
  const uint64_t source = layout_.offset_of(layout_.outbound(rank_, peer));
  return {.inbound = address_of(inbound),
          .outbound = address_of(source),
          .our_counters = our_counters,
          .source = static_cast<uint32_t>(source / kUnit),
          .target = static_cast<uint32_t>(target / kUnit)};
}

uint64_t PeerBuffers::heard(uint32_t peer, uint32_t channel, const std::byte* copy) const {
  if (!reached_.contains(peer)) return host_->counter(peer, channel).read();
  return *reinterpret_cast<const uint64_t*>(copy + shape_.counter_offset(place_of(peer), channel));
}

void PeerBuffers::release(Deadline deadline) {
  reached_.clear();
  pins_.clear();
  lanes_.reset();
  if (!own_.memory || !host_) return;
  // Ranks usually close together.
  const Deadline soon = after(std::chrono::milliseconds(200));
  while (host_->borrowers().load(std::memory_order_relaxed) > 0 && Clock::now() < soon) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  DeferredFrees::instance().keep_buffer(std::move(own_.memory), std::move(host_), deadline);
  DeferredFrees::instance().free_buffers();
}

uint32_t PeerBuffers::place_of(uint32_t rank) const {
  return std::ranges::lower_bound(neighbours_, rank) - neighbours_.begin();
}

std::byte* PeerBuffers::pinned(const std::shared_ptr<RegisteredBuffer>& buffer, Pins& pins) {
  Memory& pin = pins[buffer.get()];
  if (!pin) {
    // Two ranks that share lanes on the host both use it, so they agree on how much to pin.
    if (uses_host_) buffer->reserve();
    Memory made = device_.pin(uses_host_ ? buffer->all()
                                         : buffer->all().first(buffer->shape().data_offset()));
    std::byte* const address = made.get();
    // The buffer stays mapped for as long as it is pinned.
    pin = {address, [made = std::move(made), buffer](std::byte*) mutable { made.reset(); }};
  }
  pins_.push_back(pin);
  return device_.address_of_pinned(buffer->all().data());
}

}  // namespace uccl_ep::gpu
