// The ragged all-to-all on a GPU. protocol/ragged.h describes its streams.
//
// The exchange cuts each lane's stream into chunks, and one block moves a chunk. Blocks draw
// tickets in this order: the previous call's credit, the headers, and then rounds. Round r sends
// chunk r on every lane, and then receives chunk r - lag. A ring holds more than `lag` chunks, so a
// ticket waits only for earlier ones, here or at a peer. The local phase copies this rank's own
// slices.
#pragma once

#include "xla_ffi/gpu/kernels/headers.h"
#include "xla_ffi/gpu/kernels/prologue_epilogue.h"

namespace uccl_ep::gpu {
namespace {

// A warp copies up to 4 GiB, at any alignment.
UCCL_DEVICE void copy_bytes(const std::byte* from, uint32_t bytes, std::byte* to) {
  const size_t alignment = address_of(from) | address_of(to) | bytes;
  const auto target = [=](uint32_t) { return to; };
  if (alignment % kWide == 0) return copy_in_pieces<kWide, 8>(from, bytes, 1, target);
  if (alignment % 4 == 0) return copy_in_pieces<4, 4>(from, bytes, 1, target);
  copy_in_pieces<1, 4>(from, bytes, 1, target);
}

// A warp takes a stream's bytes in batches of this size.
constexpr uint32_t kWarpBatchBytes = 16 * kWarpSize * kWide;

class RaggedExchange {
 public:
  UCCL_DEVICE explicit RaggedExchange(Block block)
      : block_(block), call_(block.call), data_(block.call.ragged.data) {
    uint64_t longest = 0;
    UCCL_ROLLED
    for (uint32_t i = thread_index(); i < 2 * call_.ranks(); i += block_threads()) {
      if (i / 2 != block_.rank()) longest = greatest(longest, data_.with(i / 2, i % 2).bytes());
    }
    const uint32_t chunks =
        call_.ragged.chunks_for(block_max(block_.shared.block, longest), call_.lanes());
    lag_ = least(call_.ragged.most_lag, chunks);
    tickets_ = kFirstChunk + (chunks + lag_) * 2 * call_.pairs();
  }

  UCCL_DEVICE uint32_t tickets() const { return tickets_; }

  // Returns false, to all threads of the block, if the group has failed.
  UCCL_DEVICE bool run(uint32_t ticket) {
    if (ticket == kCredit) return settle_previous_call(block_);
    if (ticket == kHeaders) return open() && exchange_headers();
    const uint32_t half = (ticket - kFirstChunk) / call_.pairs(), round = half / 2;
    const bool outbound = half % 2 == 0;
    if (!outbound && round < lag_) return true;
    // Each rank begins with the next one, so that not all of them write to the same peer at once.
    const uint32_t pair =
        (ticket - kFirstChunk + (block_.rank() + 1) * call_.lanes()) % call_.pairs();
    return pair / call_.lanes() == block_.rank() ||
           move(pair, outbound, outbound ? round : round - lag_);
  }

 private:
  enum Ticket : uint32_t { kCredit, kHeaders, kFirstChunk };

  // The headers carry each stream's rows in place of a routing's digests, and count no records.
  UCCL_DEVICE bool open() const {
    if (!begin_call(block_)) return false;
    UCCL_ROLLED
    for (uint32_t peer = thread_index(); peer < call_.ranks(); peer += block_threads()) {
      call_.plan_layout.slots_sent[peer] = data_.sent_to(peer).rows();
      call_.plan_layout.slots_held[peer] = data_.received_from(peer).rows();
    }
    fill_by_block(call_.plan_layout.sets.to, call_.ranks() * call_.set().bytes(), 0);
    fill_by_block(call_.scratch.turns, 2 * call_.pairs() * sizeof(uint32_t), 0);
    sync_block();
    if (thread_index() == 0) add_release<Scope::kDevice>(&block_.progress().laid_out, uint64_t{1});
    return true;
  }

  UCCL_DEVICE bool exchange_headers() const {
    if (!Headers(block_).exchange()) return false;
    raise_word(&block_.progress().headers, Progress::kReceived);
    return true;
  }

  // Sending needs only the open rings. Receiving needs the headers too.
  UCCL_DEVICE bool await_rings(bool outbound) {
    Progress& progress = block_.progress();
    if (outbound) {
      const auto is_open = [](uint64_t word) { return uint32_t{word != 0}; };
      return is_open_ = is_open_ || await_word(block_, &progress.laid_out, "the rings", is_open);
    }
    return has_headers_ = has_headers_ || await_at_least(block_, &progress.headers,
                                                         Progress::kReceived, "the headers");
  }

  UCCL_DEVICE bool move(uint32_t pair, bool outbound, uint32_t chunk) {
    const Slices slices = data_.with(pair / call_.lanes(), outbound);
    const Slices::Share share = slices.share_of(pair % call_.lanes(), call_.lanes());
    const uint64_t before = uint64_t{chunk} * call_.ragged.chunk_units;
    if (before >= share.units) return true;
    const uint32_t units = smaller(share.units - before, call_.ragged.chunk_units);
    if (!await_rings(outbound)) return false;

    const uint32_t number = (outbound ? RingOrder::kTokens : order_of(call_).rows()) + pair;
    const Flow flow = Fetched(call_.scratch.flows + number).get();
    const uint32_t size = flow.records.size, peer = pair / call_.lanes();
    const RingMark mark{flow.count + before,
                        static_cast<uint32_t>((flow.records.position + before) % size)};
    if (!await_limit(flow.limit, mark.count + units - (outbound ? size : 0), peer)) return false;
    if (outbound || !data_.has_fault()) {
      copy_chunk(slices, (share.first + before) * kUnit, units,
                 {flow.records.data, size, mark.position}, outbound);
    }

    // A ring's counter must not go back, so its chunks are published in order. The barrier lets the
    // first warp's release cover what the others have written or read.
    uint32_t* const turn = call_.scratch.turns + number;
    if (chunk > 0 && !await_at_least(block_, turn, chunk, "its turn to publish")) return false;
    sync_block();
    bool stopped = false;
    if (warp_index() == 0) {
      const bool first = thread_index() == 0;
      const Advance advance{Fetched(rings_of(block_) + number, first).get(), mark,
                            first ? units : 0, 1};
      move_mark(advance);
      stopped = !announce(block_, advance);
    }
    if (sync_block_any(stopped)) return false;
    raise_word(turn, chunk + 1);
    return true;
  }

  UCCL_DEVICE bool await_limit(const uint64_t* limit, uint64_t needed, uint32_t peer) const {
    const auto is_ready = [=](uint64_t seen) { return has_reached(seen, needed); };
    Watchdog::Verdict verdict = Watchdog::kGoOn;
    for (Watchdog watchdog = block_.watchdog(); warp_index() == 0 && verdict == Watchdog::kGoOn;) {
      if (ballot(thread_index() == 0 && is_ready(poll(limit, is_ready)))) break;
      verdict = watchdog.wait("rows or room");
    }
    if (verdict == Watchdog::kTimeIsUp) block_.fail({Fault::kLateRecords, peer});
    return !sync_block_any(verdict != Watchdog::kGoOn);
  }

  // The chunk begins at byte `first` of the stream, and at `ring.position` in the ring.
  UCCL_DEVICE void copy_chunk(const Slices& slices, uint64_t first, uint32_t units,
                              Flow::Records ring, bool outbound) const {
    const uint32_t bytes = smaller(uint64_t{units} * kUnit, slices.bytes() - first);
    const uint64_t ring_bytes = uint64_t{ring.size} * kUnit;
    UCCL_ROLLED
    for (uint32_t batch = warp_index() * kWarpBatchBytes; batch < bytes;
         batch += block_warps() * kWarpBatchBytes) {
      const uint32_t end = least(batch + kWarpBatchBytes, bytes);
      UCCL_ROLLED
      for (uint32_t at = batch, count; at < end; at += count) {
        const Slices::Run run = slices.run_at(first + at);
        uint64_t offset = uint64_t{ring.position} * kUnit + at;
        if (offset >= ring_bytes) offset -= ring_bytes;
        count = smaller(smaller(run.bytes, end - at), ring_bytes - offset);
        if (run.data == nullptr) continue;
        std::byte* const in_ring = ring.data + offset;
        copy_bytes(outbound ? run.data : in_ring, count, outbound ? in_ring : run.data);
      }
    }
  }

  const Block block_;
  const Call& call_;
  const RaggedData& data_;
  uint32_t lag_, tickets_;
  bool is_open_ = false, has_headers_ = false;
};

// All blocks of the local phase share this.
UCCL_DEVICE void copy_own_slices(Block block) {
  const RaggedData& data = block.call.ragged.data;
  const Slices sent = data.sent_to(block.rank()), received = data.received_from(block.rank());
  const uint64_t bytes = smaller(sent.bytes(), received.bytes());
  const uint64_t warp = block_index() + grid_blocks() * warp_index(),
                 warps = grid_blocks() * block_warps();
  UCCL_ROLLED
  for (uint64_t batch = warp * kWarpBatchBytes; batch < bytes; batch += warps * kWarpBatchBytes) {
    const uint64_t end = smaller(batch + kWarpBatchBytes, bytes);
    UCCL_ROLLED
    for (uint64_t at = batch, count; at < end; at += count) {
      const Slices::Run from = sent.run_at(at), to = received.run_at(at);
      count = smaller(smaller(from.bytes, to.bytes), end - at);
      if (from.data != nullptr && to.data != nullptr) copy_bytes(from.data, count, to.data);
    }
  }
}

struct RaggedKernel {
  using Arguments = Call;
  using Shared = gpu::Shared;

  UCCL_DEVICE static void run(const Call& call, Shared& shared) {
    const Block block{call, shared};
    uint32_t ticket = begin_block(block);
    if (call.phase == Phase::kLocal) return finish(block, ticket == kNoTicket);
    for (RaggedExchange exchange(block); ticket < exchange.tickets() && exchange.run(ticket);) {
      ticket = broadcast(shared.block, thread_index() == 0 ? draw_ticket(block) : 0);
    }
  }

 private:
  UCCL_DEVICE static void finish(Block block, bool ended) {
    const RaggedData& data = block.call.ragged.data;
    if (ended || data.has_fault()) {
      fill(data.out, data.out_bytes(), ~0u, block_index() * block_threads() + thread_index(),
           grid_blocks() * block_threads());
    } else {
      copy_own_slices(block);
    }
    if (!ended && data.has_fault() && block_index() == 0 && thread_index() == 0) {
      post_fault(block, RoutingFault::from_fields(data.fault));
    }
    end_call(block);
  }
};

}  // namespace
}  // namespace uccl_ep::gpu
