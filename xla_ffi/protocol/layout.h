// Where each ring lies in a rank's registered buffer.
#pragma once

#include "xla_ffi/protocol/hosts.h"
#include "xla_ffi/protocol/ring.h"

namespace uccl_ep {

// Ranks that differ in this cannot form a group.
inline constexpr uint32_t kProtocolVersion = 8;

// The data area holds two small rings for each peer, the forward rings, and a region for each peer:
//
//   | shutdown | control | ... | forward rings | header, lane 0, ... | header, lane 0, ... | ...
//   '---- host rings ----'                     '--- buffer slot 0 ---'--- buffer slot 1 ---'
//
// Each peer writes its own rings. If any pair of ranks uses the network, there are twice as many
// host rings and regions, and the second half stages this rank's writes for the proxy. The host
// rings never move to a GPU's memory.
struct BufferLayout {
  static constexpr uint64_t kShutdownBytes = 1024;
  static constexpr uint64_t kControlBytes = 1024;
  static constexpr uint64_t kHostRingBytes = kShutdownBytes + kControlBytes;
  static constexpr uint64_t kMaxHeaderRingBytes = 64 << 10;
  static constexpr uint32_t kBufferSlots = 2;  // See double_buffering.h.
  static constexpr uint32_t kMaxLanes = 64;

  uint32_t ranks = 1;
  uint32_t lanes = 1;
  bool staged = false;
  uint64_t buffer_bytes = 0;
  ForwardingCounts forwarding;

  constexpr uint32_t rings() const { return 2 + kBufferSlots * (1 + lanes); }
  constexpr uint32_t channels() const { return 2 * rings(); }
  constexpr uint64_t regions() const { return uint64_t{ranks - 1} * (staged ? 2 : 1); }
  constexpr uint64_t region_bytes() const { return kBufferSlots * buffer_slot_bytes(); }
  constexpr uint64_t forwarding_offset() const { return regions() * kHostRingBytes; }
  constexpr uint64_t forward_rings() const { return forward_ring(forwarding.local_ranks, 0, 0); }
  constexpr uint64_t forwarding_bytes() const { return forward_ring_offset(forward_rings()); }
  constexpr uint64_t host_bytes() const { return forwarding_offset() + forwarding_bytes(); }
  constexpr uint64_t data_bytes() const { return host_bytes() + regions() * region_bytes(); }

  // Returns the size of the widest record, or zero if `buffer_bytes` leaves no room for lanes.
  constexpr uint64_t lane_bytes() const {
    if (buffer_slot_bytes() < header_bytes()) return 0;
    return round_down((buffer_slot_bytes() - header_bytes()) / lanes, kUnit);
  }

  constexpr RingPlace shutdown() const { return {0, 0, kShutdownBytes}; }
  constexpr RingPlace control() const { return {1, kShutdownBytes, kControlBytes}; }
  constexpr RingPlace header(uint32_t buffer_slot) const {
    return {2 + buffer_slot * (1 + lanes), buffer_slot * buffer_slot_bytes(), header_bytes()};
  }
  constexpr RingPlace lane(uint32_t buffer_slot, uint32_t lane) const {
    const RingPlace first = header(buffer_slot);
    return {first.index + 1 + lane, first.offset + first.bytes + lane * lane_bytes(), lane_bytes()};
  }

  // These number the region of `owner`'s buffer that `peer` writes, and the one staged for `peer`.
  constexpr uint64_t inbound(uint32_t owner, uint32_t peer) const { return peer - (peer > owner); }
  constexpr uint64_t outbound(uint32_t owner, uint32_t peer) const {
    return ranks - 1 + inbound(owner, peer);
  }

  // Numbers the forward ring that the local peer with this local rank writes.
  constexpr uint64_t forward_ring(uint32_t local_rank, uint32_t source, uint32_t lane) const {
    return (uint64_t{local_rank} * forwarding.sources + source) * lanes + lane;
  }
  constexpr uint64_t forward_ring_offset(uint64_t ring) const {
    return ring * (ForwardRing::kRecords + lane_bytes());
  }

  // These return offsets in the data area.
  constexpr uint64_t offset_of(uint64_t region) const {
    return host_bytes() + region * region_bytes();
  }
  constexpr uint64_t offset_of(uint64_t region, RingPlace ring) const {
    const bool on_host = ring.index <= control().index;
    return (on_host ? region * kHostRingBytes : offset_of(region)) + ring.offset;
  }

  // Each lane carries ascending tokens, and both of its ends know which.
  constexpr uint32_t lane_of(int32_t token) const { return static_cast<uint32_t>(token) % lanes; }

  // Returns how many consecutive tokens surely fit an empty lane's rings, wherever in them they
  // begin, if `withheld` bytes of each ring's credit are still to come.
  constexpr uint64_t tokens_that_fit(uint64_t record_bytes, uint64_t withheld = 0) const {
    const uint64_t records = (lane_bytes() - withheld) / record_bytes;
    return lanes * (records > 1 ? records - 1 : 1);  // A gap may take the place of one record.
  }

  // Returns the least `buffer_bytes` whose lanes hold a record of this size.
  constexpr uint64_t buffer_bytes_for(uint64_t record_bytes) const {
    BufferLayout trial = *this;
    uint64_t enough = fixed_bytes() + shares() * (kMaxHeaderRingBytes + lanes * record_bytes);
    for (uint64_t too_few = 0; enough - too_few > 1;) {
      trial.buffer_bytes = too_few + (enough - too_few) / 2;
      (trial.lane_bytes() >= record_bytes ? enough : too_few) = trial.buffer_bytes;
    }
    return enough;
  }

 private:
  constexpr uint64_t fixed_bytes() const {
    return forwarding_offset() + forward_rings() * ForwardRing::kRecords;
  }
  // The forward rings of one local rank and one source are as large as a buffer slot's lanes.
  constexpr uint64_t shares() const { return regions() * kBufferSlots + forward_rings() / lanes; }
  constexpr uint64_t buffer_slot_bytes() const {
    if (ranks == 1 || buffer_bytes < fixed_bytes()) return 0;
    return round_down((buffer_bytes - fixed_bytes()) / shares(), kUnit);
  }
  constexpr uint64_t header_bytes() const {
    return smaller(kUnit + round_down(buffer_slot_bytes() / 32, kUnit), kMaxHeaderRingBytes);
  }
};
static_assert(BufferLayout{.lanes = BufferLayout::kMaxLanes}.channels() <= kMaxChannels);

}  // namespace uccl_ep
