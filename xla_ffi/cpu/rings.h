// All of a rank's rings, and the state that one call leaves on them for the next.
#pragma once

#include <vector>

#include "xla_ffi/cpu/ring.h"
#include "xla_ffi/protocol/double_buffering.h"

namespace uccl_ep::cpu {

// A start tells its finish where it began on an outbound lane, and how many records it sent.
struct HeadStart {
  RingMark origin;
  uint32_t records;
};

class Rings {
 public:
  // A backlog is the units that have yet to move on one header ring. After an abandoned start, it
  // exceeds the present call's header.
  struct Backlog {
    int64_t out = 0, in = 0;
  };

  Rings(Endpoint& endpoint, const BufferLayout& layout, std::span<const uint32_t> host_of = {});

  const BufferLayout& layout() const { return layout_; }
  const Hosts& hosts() const { return hosts_; }
  uint32_t rank() const { return rank_; }
  const std::vector<uint32_t>& peers() const { return peers_; }  // This rank is not one.

  Duplex& at(uint32_t peer, uint32_t ring) {
    return rings_[layout_.inbound(rank_, peer) * layout_.rings() + ring];
  }
  Duplex& lane(uint32_t peer, uint32_t buffer_slot, uint32_t lane) {
    return at(peer, layout_.lane(buffer_slot, lane).index);
  }

  // `source` is an index among the sources of whichever of the two ranks is the forwarder.
  Duplex& forward_ring(uint32_t local_rank, uint32_t source, uint32_t lane) {
    return forward_rings_[layout_.forward_ring(local_rank, source, lane)];
  }

  Backlog& backlog(uint32_t buffer_slot, uint32_t peer) {
    return backlogs_[buffer_slot * layout_.ranks + peer];
  }
  HeadStart& head_start(uint32_t buffer_slot, uint32_t peer, uint32_t lane) {
    return head_starts_[(buffer_slot * layout_.ranks + peer) * layout_.lanes + lane];
  }

  BufferSlots buffer_slots;
  uint64_t claims = 0;

 private:
  BufferLayout layout_;
  uint32_t rank_;
  Hosts hosts_;
  std::vector<uint32_t> peers_;
  std::vector<Duplex> rings_, forward_rings_;
  std::vector<Backlog> backlogs_;
  std::vector<HeadStart> head_starts_;
};

}  // namespace uccl_ep::cpu
