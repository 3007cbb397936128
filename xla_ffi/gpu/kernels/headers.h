// One block sends a call's header to every peer, and receives theirs.
//
// Each move takes as much of every header as its ring allows. A thread for each peer finds how much
// that is, a warp copies it, and that thread then tells the peer.
#pragma once

#include "xla_ffi/gpu/kernels/header_pieces.h"

namespace uccl_ep::gpu {
namespace {

// A ring's counter must not go back, so new credit waits until the previous call's has been given.
UCCL_DEVICE bool await_credit(Block block) {
  return await_at_least(block, &block.progress().credited, 1, "the previous call's credit");
}

class Headers {
 public:
  UCCL_DEVICE explicit Headers(Block block) : block_(block), call_(block.call), pieces_(block) {}

  // Sends and receives all, and checks them. Then header_from() has each rank's, this one's too,
  // and each inbound flow begins at this call's first record. A start that must not wait only sends
  // what fits, which is at most two stretches of a ring.
  UCCL_DEVICE bool exchange() {
    pieces_.write_preambles();
    Watchdog watchdog = block_.watchdog();
    began_ = ticks();
    bool left[2] = {call_.waits(), true};  // Something is left to receive, and to send.
    for (uint32_t pass = 0;; ++pass) {
      moved_ = false;
      UCCL_ROLLED
      for (int outbound = 1; outbound >= 0; --outbound) {
        if (!(outbound ? left[1] : left[0])) continue;
        if (!outbound && pass == 0 && !await_credit(block_)) return false;
        (outbound ? left[1] : left[0]) = move(outbound, outbound && pass == 0 && call_.waits());
      }
      const bool exchanged = !left[0] && !left[1];
      const bool skipping = exchanged && call_.waits() && block_.context().abandoned &&
                            !sync_block_any(stopped_) && skip_abandoned();
      if (sync_block_any(stopped_)) return false;
      if (call_.waits() ? exchanged && !skipping : exchanged || pass == 1) break;
      if (sync_block_any(moved_) || !call_.waits()) {
        watchdog.note_progress();
        continue;
      }
      const uint32_t verdict =
          broadcast(block_.shared.block, warp_index() ? 0u : watchdog.wait("headers"));
      if (verdict == Watchdog::kTimeIsUp) blame(left[1], left[0]);
      if (verdict != Watchdog::kGoOn) return false;
    }
    if (!call_.waits()) return true;
    if (block_.context().abandoned) open_flows(block_, true);
    return call_.kind == Call::kDispatch || !sync_block_any(routings_differ());
  }

 private:
  UCCL_DEVICE bool is_peer(uint32_t rank) const {
    return rank < call_.ranks() && rank != block_.rank();
  }

  UCCL_DEVICE Fetched<Ring> fetch_ring(uint32_t peer, bool outbound) const {
    if (!is_peer(peer)) return {};
    return block_.setup().header_rings + header_ring_index(block_, peer, outbound);
  }

  // Returns whether any header has more to move in this direction.
  UCCL_DEVICE bool move(bool outbound, bool with_own) {
    bool left = false;
    UCCL_ROLLED
    for (uint32_t first = 0; first < call_.ranks(); first += block_threads()) {
      const uint32_t peer = first + thread_index();
      int64_t* const counted = is_peer(peer) ? &backlog_with(block_, peer, outbound) : nullptr;
      Fetched fetched_backlog(counted, counted != nullptr);
      Fetched fetched_ring = fetch_ring(peer, outbound);
      const uint32_t manifest = pieces_.manifest_with(peer, outbound);
      const Ring ring = fetched_ring.get();
      int64_t backlog = fetched_backlog.get();

      Fetched fetched_mark(ring.mark, backlog > 0);
      const uint64_t limit = backlog > 0 ? read_limit(ring.limit) : 0;
      const RingMark mark = fetched_mark.get();
      const uint32_t size = pieces_.units(manifest != Hop::kNone);
      uint32_t units = 0;
      HeaderMove& next = block_.shared.moves[thread_index()];
      next = {};
      if (backlog > 0) {
        units = smaller(
            outbound ? mark.writable(ring.size, 1, limit) : mark.readable(ring.size, 1, limit),
            backlog);
        next = {ring.data + mark.stretch(ring.size, 1u).first * kUnit,
                (size - backlog) * kUnitPieces, units * kUnitPieces, manifest};
        *counted = backlog -= units;
      } else if (with_own && peer == block_.rank()) {
        next = {nullptr, 0, size * kUnitPieces, manifest};
      }
      left |= backlog > 0;
      moved_ |= units > 0;
      if (!sync_block_any(next.count > 0)) continue;

      const uint32_t peers = least(call_.ranks() - first, block_threads());
      UCCL_ROLLED
      for (uint32_t i = warp_index(); i < peers; i += block_warps()) {
        const HeaderMove& some = block_.shared.moves[i];
        if (some.count > 0 && !pieces_.copy(first + i, some, outbound))
          stopped_ = block_.fail({Fault::kDisagreement, first + i});
      }
      if (sync_block_any(stopped_)) return stopped_ = true, false;
      Advance advance{ring, mark, units, 1};
      if (!outbound && units > 0 && backlog == 0) {
        owe(block_, call_.pairs() + peer, advance);
        advance.records = 0;
        // The difference is signed, because a driver may set the clock back a little.
        add_relaxed<uint64_t>(&block_.setup().peers[peer].ticks_waited,
                              greatest<int64_t>(ticks() - began_, 0));
      }
      move_mark(advance);
      stopped_ = !announce(block_, advance);
    }
    return sync_block_any(left);
  }

  // Skips the records of an abandoned start as they land. Returns whether any are left.
  UCCL_DEVICE bool skip_abandoned() {
    // A gather that is not forwarded reads every lane, so its list of rings has them all.
    const Ring* lanes = block_.setup().rings_for(block_.context().buffer_slot, false, true);
    late_ = Hop::kNone;
    for (uint32_t pair = thread_index(); pair - warp_thread() < call_.pairs();
         pair += block_threads()) {
      const Ring ring = pair < call_.pairs() ? lanes[pair] : Ring{};
      const RingMark mark = ring.data ? *ring.mark : RingMark{};
      uint32_t units = 0;
      if (ring.data != nullptr) {
        units = mark.units_before(
            header_from(call_, ring.peer)[call_.header().origins() + pair % call_.lanes()]);
      }
      if (units > 0 && read_limit(ring.limit) - mark.count < units) units = 0, late_ = ring.peer;
      moved_ |= units > 0;
      move_mark({ring, mark, units, 1});
      stopped_ = stopped_ || !announce(block_, {ring, mark, units, 1});
    }
    return sync_block_any(late_ != Hop::kNone);
  }

  UCCL_DEVICE bool routings_differ() const {
    bool failed = false;
    UCCL_ROLLED
    for (uint32_t rank = thread_index(); rank < call_.ranks(); rank += block_threads()) {
      Fetched sent(call_.plan_layout.slots_sent + rank), held(call_.plan_layout.slots_held + rank);
      const int32_t* header = header_from(call_, rank);
      Fetched they_sent(header + HeaderLayout::kSlotsSent),
          they_hold(header + HeaderLayout::kSlotsHeld);
      if (!routings_match(sent.get(), held.get(), they_sent.get(), they_hold.get())) {
        failed = block_.fail({Fault::kDifferentRoutings, rank});
      }
    }
    return failed;
  }

  // Names the peers that owe a header, or if none does, room for ours.
  UCCL_DEVICE void blame(bool sending, bool receiving) const {
    if (!sending && !receiving) {
      if (late_ != Hop::kNone) block_.fail({Fault::kLateRecords, late_});
      return;
    }
    if (thread_index() != 0) return;
    Fault fault{Fault::kLateHeaders};
    UCCL_ROLLED
    for (uint32_t peer = 0; peer < call_.ranks(); ++peer) {
      if (!is_peer(peer) || backlog_with(block_, peer, !receiving) == 0) continue;
      if (++fault.detail > Status::kMostLate) continue;
      store_relaxed<Scope::kSystem>(block_.setup().status->late + fault.detail - 1, peer);
    }
    block_.fail(fault);
  }

  const Block block_;
  const Call& call_;
  const HeaderPieces pieces_;
  uint64_t began_ = 0;
  uint32_t late_ = Hop::kNone;
  bool moved_ = false, stopped_ = false;  // The threads of a warp agree on the second.
};

}  // namespace
}  // namespace uccl_ep::gpu
