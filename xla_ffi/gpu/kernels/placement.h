// Applies protocol/capacity.h on a GPU, once all of a dispatch's headers are in. One block places
// this rank's rows, and another finds which of this rank's slots the others drop.
#pragma once

#include "xla_ffi/gpu/kernels/checksum.h"
#include "xla_ffi/gpu/kernels/header_pieces.h"
#include "xla_ffi/protocol/capacity.h"

namespace uccl_ep::gpu {
namespace {

// Returns Call::table_words() of working memory. Each of its two users has its own `number`.
UCCL_DEVICE int32_t* table_of(Block block, uint32_t number) {
  const uint32_t words = block.call.table_words();
  return words <= Shared::kTableWords ? block.shared.table
                                      : block.call.scratch.tables + size_t{number} * words;
}

UCCL_DEVICE const int32_t* counts_from(const Call& call, uint32_t rank) {
  return header_from(call, rank) + call.header().counts();
}

// This is trim_to_capacity() for a whole warp.
UCCL_DEVICE uint64_t trim_by_warp(const Call& call, int32_t* demand) {
  const uint32_t experts = call.local_experts(), capacity = call.shape.capacity,
                 align = call.shape.align;
  const auto total = [=](uint32_t limit) {
    uint64_t rows = 0;
    UCCL_ROLLED
    for (uint32_t e = warp_thread(); e < experts; e += kWarpSize)
      rows += rows_taken(demand[e], limit, align);
    return warp_sum(rows);
  };
  const uint64_t needed = total(INT32_MAX);
  if (needed <= capacity) return needed;

  const Quota quota = Quota::find(capacity, align, total);
  UCCL_ROLLED
  for (uint32_t first = 0, trimmed = 0; first < experts; first += kWarpSize) {
    const uint32_t e = first + warp_thread();
    const bool over = e < experts && quota.trims(demand[e]);
    const WarpMask others = ballot(over);
    if (over) demand[e] = quota.kept(demand[e], trimmed + threads_before(others));
    trimmed += count_threads(others);
  }
  return needed;
}

// Writes Scratch::spans, and the parts of the plan that count rows.
UCCL_DEVICE bool place_rows(Block block) {
  const Call& call = block.call;
  const uint32_t ranks = call.ranks();
  const IntegerDivisor& experts = call.local_experts();
  int32_t *const counts = table_of(block, 0), *const kept = counts + ranks * experts;
  const RowTable table{kept + experts, ranks, experts};
  bool failed = false;
  UCCL_ROLLED
  for (uint32_t i = thread_index(); i < ranks * experts; i += block_threads()) {
    counts[i] = counts_from(call, i / experts)[block.rank() * experts + i % experts];
    if (!call.shape.is_valid_count(counts[i]))
      failed = block.fail({Fault::kBadHeader, i / experts});
  }
  if (sync_block_any(failed)) return false;
  UCCL_ROLLED
  for (uint32_t e = thread_index(); e < experts; e += block_threads()) {
    int32_t demand = 0;
    UCCL_ROLLED
    for (uint32_t source = 0; source < ranks; ++source) demand += counts[source * experts + e];
    call.routing.demand[e] = kept[e] = demand;
  }
  sync_block();
  if (warp_index() == 0) trim_by_warp(call, kept);
  sync_block();

  PlanWriter writer(call);
  int32_t rows = 0, arrivals = 0;
  UCCL_ROLLED
  for (uint32_t e = thread_index(); e - thread_index() <= experts; e += block_threads()) {
    const int32_t count = e < experts ? kept[e] : 0;
    const int32_t size = divide_up(count, call.shape.align) * call.shape.align;
    const int32_t first = block_scan(block.shared.block, size, rows);
    if (e <= experts) writer.put(PlanArray::kLayout, call.plan_layout.experts + e, {first, count});
    if (e >= experts) continue;
    call.routing.group_sizes[e] = size;
    table.place(e, first, count, [&](uint32_t source) { return counts[source * experts + e]; });
  }
  sync_block();
  UCCL_ROLLED
  for (uint32_t i = thread_index(); i < ranks * experts; i += block_threads()) {
    call.scratch.spans[i] = {table.first_rows[i], table.rows_from(i / experts, i % experts)};
  }
  for (uint32_t source = thread_index(); source - thread_index() <= ranks;
       source += block_threads()) {
    int32_t count = 0;
    // Each thread begins at another expert, so that they use different banks of shared memory.
    UCCL_ROLLED
    for (uint32_t i = 0, e = source % experts; source < ranks && i < experts; ++i) {
      count += table.rows_from(source, e);
      e = e + 1 < experts ? e + 1 : 0;
    }
    const int32_t first = block_scan(block.shared.block, count, arrivals);
    if (source < ranks) call.plan_layout.slots_held[source] = 0;
    if (source <= ranks)
      writer.put(PlanArray::kSourceStarts, call.plan.source_starts + source, first);
  }
  writer.commit();
  return true;
}

// One thread sets the routing's status, and tells the host if that is not zero.
UCCL_DEVICE void settle_status(Block block, const WorstRanks& worst) {
  const Call& call = block.call;
  *call.routing.capacity_needed = static_cast<int32_t>(worst.rows_needed);
  const RoutingFault fault = worst.fault(call.shape, call.routing.drop);
  *call.plan.status = fault.status;
  if (fault.status != kRoutingOk) post_fault(block, fault);
}

// Writes Scratch::quotas and the routing's status.
UCCL_DEVICE bool find_overflow(Block block) {
  constexpr uint32_t kRanksAtOnce = 16;
  const Call& call = block.call;
  const uint32_t ranks = call.ranks(), experts = call.shape.experts;
  int32_t *const kept = table_of(block, 1), *const earlier = kept + experts;

  // Of two such keys, the greater has the greater amount, or else the lower rank.
  const auto key_of = [](uint64_t amount, uint32_t rank) {
    return amount << kPeerBits | (kMaxRanks - 1 - rank);
  };
  const auto rank_in = [](uint64_t key) {
    return static_cast<int32_t>(kMaxRanks - 1 - key % kMaxRanks);
  };
  uint64_t bad = 0, busiest = 0;
  UCCL_ROLLED
  for (uint32_t rank = thread_from_end(); rank < ranks; rank += block_threads()) {
    if (header_from(call, rank)[HeaderLayout::kBadToken] >= 0) bad = greatest(bad, key_of(1, rank));
  }
  bool failed = false;
  UCCL_ROLLED
  for (uint32_t e = thread_index(); e < experts; e += block_threads()) {
    uint32_t sum = 0;
    for (uint32_t first = 0; first < ranks; first += kRanksAtOnce) {
      Fetched<int32_t> counts[kRanksAtOnce];
      UCCL_UNROLL
      for (uint32_t i = 0; i < kRanksAtOnce; ++i) {
        if (first + i < ranks) counts[i] = counts_from(call, first + i) + e;
      }
      uint32_t culprit = Hop::kNone;
      UCCL_UNROLL
      for (uint32_t i = 0; i < kRanksAtOnce; ++i) {
        if (first + i == block.rank()) earlier[e] = sum;
        if (!call.shape.is_valid_count(counts[i].get())) culprit = first + i;
        sum += counts[i].get();
      }
      if (culprit != Hop::kNone) failed = block.fail({Fault::kBadHeader, culprit});
    }
    kept[e] = sum;
  }
  if (sync_block_any(failed)) return false;
  UCCL_ROLLED
  for (uint32_t rank = warp_index(); rank < ranks; rank += block_warps()) {
    busiest =
        greatest(busiest, key_of(trim_by_warp(call, kept + rank * call.local_experts()), rank));
  }
  busiest = block_max(block.shared.block, busiest);
  bad = block_max(block.shared.block, bad);
  UCCL_ROLLED
  for (uint32_t e = thread_index(); e < experts; e += block_threads()) {
    call.scratch.quotas[e] = kept[e] - earlier[e];
  }
  if (thread_index() > 0) return true;
  settle_status(block, {.busiest = rank_in(busiest),
                        .rows_needed = static_cast<int64_t>(busiest >> kPeerBits),
                        .with_bad_id = rank_in(bad),
                        .bad_header = bad ? header_from(call, rank_in(bad)) : nullptr});
  return true;
}

}  // namespace
}  // namespace uccl_ep::gpu
