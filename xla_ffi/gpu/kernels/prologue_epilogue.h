// A call's prologue, which finds its place among the calls and opens its rings, and its epilogue,
// which records it, reports to the host and fills the results with NaN after a fault.
#pragma once

#include "xla_ffi/gpu/kernels/header_pieces.h"

namespace uccl_ep::gpu {
namespace {

constexpr uint32_t kNoTicket = ~0u;

// One thread draws a ticket. The upper half of the counter sums a tag from each drawer's scratch
// buffer, so a block notices if the blocks of another call have drawn from it.
UCCL_DEVICE uint32_t draw_ticket(Block block) {
  const uint64_t address = address_of(block.call.scratch.blocks_done);
  const uint32_t tag =
      slot_digest(static_cast<uint32_t>(address), static_cast<uint32_t>(address >> 32));
  const uint64_t word = fetch_add(&block.progress().tickets, uint64_t{tag} << 32 | 1);
  const auto ticket = static_cast<uint32_t>(word);
  if (word >> 32 == ticket * tag) return ticket;
  block.fail({Fault::kBusy});
  return kNoTicket;
}

// One thread works out the call's number and buffer slot. All blocks of all ranks get the same.
UCCL_DEVICE void place_call(const Call& call, Context& context) {
  const History& history = context.history;
  const uint32_t resumed =
      history.buffer_slots.resumed_by(call.stage, &context.start_ticket, call.form);
  context.resumed = resumed != BufferSlots::kNone;
  const uint32_t slot = context.resumed ? resumed : history.buffer_slots.choose(history.claims);
  context.buffer_slot = slot;
  context.tokens_sent = context.resumed ? history.tokens_sent[slot] : 0;
  context.abandoned =
      history.abandoned[slot] || (history.buffer_slots.open[slot] && !context.resumed);
}

// The threads of a block copy an object that is in its shared memory or its arguments.
template <typename T>
UCCL_DEVICE void copy_by_block(T& to, const T& from) {
  for (uint32_t at = 8 * thread_index(); at < sizeof(T); at += 8 * block_threads()) {
    __builtin_memcpy(__builtin_assume_aligned(reinterpret_cast<char*>(&to) + at, 8),
                     __builtin_assume_aligned(reinterpret_cast<const char*>(&from) + at, 8), 8);
  }
}

// Every block begins with this, whose loads are all in flight together. Returns the block's first
// ticket, or kNoTicket if the group has failed.
UCCL_DEVICE uint32_t begin_block(Block block) {
  constexpr uint32_t kPieces = offsetof(Context, signature) / sizeof(Piece);
  static_assert(offsetof(State, history) - offsetof(State, setup) == offsetof(Context, history));
  static_assert(kPieces <= 2 * kWarpSize);
  const Call& call = block.call;
  Context& context = block.context();
  const bool exchanging = call.phase == Phase::kExchange, first = thread_index() == 0;
  Fetched piece(reinterpret_cast<const Piece*>(&call.state->setup) + thread_index(),
                thread_index() < kPieces);
  Fetched start_ticket(call.ticket, first && call.stage == Stage::kFinish),
      position(call.position, first && call.position != nullptr);
  const uint32_t drawn = !exchanging ? block_index() : first ? draw_ticket(block) : 0;
  bool failed = thread_from_end() == 0 && has_failed(*call.state);
  if (thread_index() < kPieces) {
    const Piece value = piece.get();
    __builtin_memcpy(block.shared.context + thread_index() * sizeof(Piece), &value, sizeof(Piece));
  }
  if (first && exchanging && block_index() == 0) *call.scratch.blocks_done = 0;
  failed = sync_block_any(failed);

  if (first) {
    context.start_ticket = start_ticket.get(), context.position = position.get();
    place_call(call, context);
  }
  sync_block();
  if (context.resumed) {
    copy_by_block(context.signature, context.history.buffer_slots.signatures[context.buffer_slot]);
  } else {
    copy_by_block(context.signature, call.signature);
    if (first) context.signature.call = context.history.calls;
  }
  return broadcast(block.shared.block, failed ? kNoTicket : drawn);
}

UCCL_DEVICE Fault check_call(Block block) {
  const Call& call = block.call;
  const Context& context = block.context();
  const BufferLayout& layout = block.setup().layout;
  const auto position = static_cast<uint32_t>(context.position);
  if (call.position != nullptr && position != block.setup().position)
    return {Fault::kWrongRank, 0, position};
  if (has_changed_operands(call.stage, &context.start_ticket)) return {Fault::kChangedOperands};
  if (call.layout.lanes != layout.lanes || call.layout.forwarding != layout.forwarding ||
      call.layout.staged != layout.staged || call.layout.buffer_bytes != layout.buffer_bytes) {
    return {Fault::kWrongLayout};
  }
  return {Fault::kNone};
}

// This is part 0 of the layout step. A new call notes where its records will begin.
UCCL_DEVICE bool begin_call(Block block) {
  const Call& call = block.call;
  const Setup& setup = block.setup();
  const Context& context = block.context();
  if (thread_index() == 0)
    store_relaxed<Scope::kSystem>(&setup.status->totals.started, context.history.calls + 1);
  if (const Fault fault = check_call(block); fault.kind != Fault::kNone) return !block.fail(fault);
  if (thread_index() == 0 && call.kind == Call::kDispatch && call.waits())
    *call.plan_layout.checksum = 0;
  open_flows(block, false);

  if (context.resumed && !(call.forwards_in_start() && exchanges_headers(block))) return true;
  const HeaderPieces headers(block);
  UCCL_ROLLED
  for (uint32_t pair = thread_from_end(); pair < call.pairs(); pair += block_threads()) {
    const uint32_t peer = pair / call.lanes(), lane = pair % call.lanes();
    const RingPlace place{BufferLayout{.lanes = call.lanes()}.lane(context.buffer_slot, lane)};
    Fetched mark(setup.marks + peer * call.layout.channels() + place.told_channel(true));
    Fetched sending(&backlog_with(block, peer, true), lane == 0),
        receiving(&backlog_with(block, peer, false), lane == 0);
    const uint32_t sent = headers.units(headers.manifest_with(peer, true) != Hop::kNone);
    const uint32_t received = headers.units(headers.manifest_with(peer, false) != Hop::kNone);
    if (!context.resumed) origin_of(block, pair) = static_cast<uint32_t>(mark.get().count);
    if (lane > 0 || peer == block.rank()) continue;
    backlog_with(block, peer, true) = sending.get() + sent;
    backlog_with(block, peer, false) = receiving.get() + received;
  }
  return true;
}

// Reads the host's abort word, and returns the credit that the previous call left.
UCCL_DEVICE bool settle_previous_call(Block block) {
  if (thread_from_end() == 0 && load_relaxed<Scope::kSystem>(&block.setup().status->abort) != 0) {
    block.fail({Fault::kAborted});
  }
  if (!return_credit(block)) return false;
  raise_word(&block.progress().credited, 1);
  return true;
}

UCCL_DEVICE void fill_by_block(void* data, size_t bytes, uint32_t word) {
  fill(static_cast<std::byte*>(data), bytes, word, thread_index(), block_threads());
}

// Fills the call's float results with NaN. If the group has `ended`, it fills the others too.
UCCL_DEVICE void poison_results(const Call& call, bool ended) {
  const Shape& shape = call.shape;
  const size_t rows = shape.capacity, slots = shape.slots();
  fill_by_block(call.scalars.out, (call.kind == Call::kGather ? slots : rows) * call.scalars.bytes,
                ~0u);
  for (uint32_t s = 0; s < call.gather.sum_count; ++s) {
    fill_by_block(call.gather.sums[s].out, shape.tokens * call.gather.sums[s].type.bytes, ~0u);
  }
  for (uint32_t o = 0; o < call.scatter.output_count; ++o) {
    const RowOutput& output = call.scatter.outputs[o];
    const RowType type = call.scatter.vectors[output.vector].type;
    if (ended || type.element != Element::kOpaque) {
      fill_by_block(output.out, rows * output.bytes(type), ~0u);
    }
  }
  if (call.kind != Call::kDispatch) return;
  // The plan is made empty, so that the rest of the program indexes nothing with it.
  UCCL_ROLLED
  for (uint32_t name = 0; name < PlanArray::kCount; ++name) {
    const PlanArray array = call.plan_array(name);
    const uint64_t words = name == PlanArray::kLayout ? call.plan.layout_words : array.words;
    fill_by_block(array.data, words * sizeof(int32_t), array.empty);
  }
  UCCL_ROLLED
  for (uint32_t e = thread_index(); e < call.local_experts(); e += block_threads()) {
    call.routing.group_sizes[e] = call.routing.demand[e] = 0;
  }
  if (thread_index() != 0) return;
  *call.routing.capacity_needed = 0;
  *call.plan.status = kGroupEnded;
}

// One thread calls this. Rank::failure() acquires the error word.
UCCL_DEVICE void report_fault(Block block) {
  State& state = *block.call.state;
  if (fetch_add(&state.reported, 1u) != 0) return;
  Status& status = *block.setup().status;
  const uint64_t word = load_relaxed<Scope::kDevice>(&state.fault);
  const Fault fault = Fault::unpack(word);
  UCCL_ROLLED
  for (uint32_t at = 0; at < sizeof(Signature); at += 4) {
    uint32_t ours;
    __builtin_memcpy(&ours, reinterpret_cast<const char*>(&block.context().signature) + at, 4);
    store_word(reinterpret_cast<std::byte*>(&status.ours) + at, ours);
    if (fault.kind != Fault::kDisagreement) continue;
    store_word(reinterpret_cast<std::byte*>(&status.theirs) + at,
               header_from(block.call, fault.peer)[at / 4]);
  }
  store_release<Scope::kSystem>(&status.fault, word);
}

// Enters the call in the History, and leaves the Progress as the next call needs it.
UCCL_DEVICE void record_call(Block block, const Totals& totals) {
  const Call& call = block.call;
  const Context& context = block.context();
  History& history = call.state->history;
  Progress& progress = block.progress();
  const uint32_t slot = context.buffer_slot;
  const bool starts = call.stage == Stage::kStart;
  if (starts) copy_by_block(history.buffer_slots.signatures[slot], context.signature);
  if (thread_from_end() != 0) return;
  if (starts)
    history.tokens_sent[slot] = call.waits() ? call.forwarded_by_start : progress.room - 1;
  history.calls = context.history.calls + 1;
  history.odd = !context.history.odd;
  history.claims = context.history.claims + !context.resumed;
  history.buffer_slots.open[slot] = starts;
  history.abandoned[slot] = context.abandoned && !call.waits();
  progress.laid_out = progress.credited = progress.headers = progress.room = 0;
  for (uint32_t& turn : progress.turns) turn = 0;
  store_relaxed<Scope::kDevice>(&progress.tickets, uint64_t{0});

  Totals& shown = block.setup().status->totals;
  store_relaxed<Scope::kSystem>(&shown.commands, totals.commands);
  store_relaxed<Scope::kSystem>(&shown.bytes_direct, totals.bytes_direct);
  store_relaxed<Scope::kSystem>(&shown.bytes_network, totals.bytes_network);
  store_relaxed<Scope::kSystem>(&shown.finished, context.history.calls + 1);
}

// Every block of the call's last launch calls this, and the last to arrive does the work.
UCCL_DEVICE void end_call(Block block) {
  const Call& call = block.call;
  const bool starts = call.stage == Stage::kStart;
  uint32_t* const blocks_done = starts ? &block.progress().blocks_done : call.scratch.blocks_done;
  if (!is_last(block.shared.block, blocks_done, grid_blocks())) return;
  Fetched status(call.plan.status, !starts && call.kind != Call::kDispatch);
  Fetched totals(&call.state->totals, thread_from_end() == 0);
  const bool ended = sync_block_any(has_failed(*call.state));
  if (starts && thread_index() == 0)
    *call.ticket = ticket_for(block.context().signature.call, call.form);
  if (!starts && (ended || status.get() != kRoutingOk)) poison_results(call, ended);
  if (!ended) return record_call(block, totals.get());
  if (thread_index() == 0) report_fault(block);
}

}  // namespace
}  // namespace uccl_ep::gpu
