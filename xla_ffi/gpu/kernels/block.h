// What the threads of a block share, and how they wait for other blocks.
#pragma once

#include "xla_ffi/gpu/kernels/fetch.h"
#include "xla_ffi/gpu/kernels/rows.h"
#include "xla_ffi/gpu/kernels/watchdog.h"

namespace uccl_ep::gpu {
namespace {

// Each block copies the first two from the State as it begins, and works out the rest.
struct Context {
  Setup setup;
  History history;

  alignas(16) Signature signature;  // This has the call's number, or its start's if it is resumed.
  uint32_t buffer_slot;
  uint32_t tokens_sent;  // If the call is resumed, its start sent this many.
  int32_t start_ticket, position;
  bool resumed;
  bool abandoned;  // The lanes may hold the records of an abandoned start.
};

// A job is one warp's work on one token. jobs.h says what the fields mean in each stage.
struct Job {
  std::byte* record;
  uint32_t group, token;
  uint32_t first, count;  // These are the token's arrivals.
};

// Each warp keeps these lists while it runs a job.
struct WarpLists {
  std::byte* records[kWarpSize];
  Term terms[kWarpSize];
  int32_t rows[kWarpSize];
};

// These pieces of one peer's header move next. Any before piece 0 pad out an abandoned header.
struct HeaderMove {
  std::byte* data;
  int64_t first;
  uint32_t count;
  uint32_t manifest;  // This numbers the peer among our forwarders or sources, or is Hop::kNone.
};

struct Shared {
  static constexpr uint32_t kTableWords = 6144;
  static constexpr uint32_t kTallyWords = kTableWords / 2 / kTallyKeys;

  // Shared memory cannot hold a type that has default values.
  alignas(Context) std::byte context[sizeof(Context)];
  BlockShared block;

  // A barrier separates the uses of these.
  union {
    TokenWord tally[kTallyWords][kTallyKeys];
    int32_t table[kTableWords];
    HeaderMove moves[kMaxThreads];
    struct {
      Job jobs[kMaxThreads];
      WarpLists warps[kMaxWarps];
    } work;
  };
};

// All threads of a block call together any function that takes this, unless it says otherwise. One
// that returns a bool gives all of them false if the group has failed.
struct Block {
  const Call& call;
  Shared& shared;

  UCCL_DEVICE Context& context() const { return *reinterpret_cast<Context*>(shared.context); }
  UCCL_DEVICE const Setup& setup() const { return context().setup; }
  UCCL_DEVICE Progress& progress() const { return call.state->progress; }
  UCCL_DEVICE uint32_t rank() const { return setup().rank; }
  UCCL_DEVICE uint32_t stamp() const { return static_cast<uint32_t>(context().signature.call); }
  UCCL_DEVICE Watchdog watchdog() const { return {*call.state, setup()}; }

  // Any thread may call this. It returns true, for the caller to note that it has failed.
  UCCL_DEVICE bool fail(Fault fault) const { return gpu::fail(*call.state, fault), true; }
};

// A loop that starts from this uses the last warp first. It then runs beside a short loop that
// starts from thread_index(), and their loads overlap.
UCCL_DEVICE uint32_t thread_from_end() { return block_threads() - 1 - thread_index(); }

// Any thread reads a word that it waits for, and acquires it if `is_ready`. On some GPUs an acquire
// empties a cache that other blocks use, so a poll that fails makes none there. The acquire has the
// system's scope, because what the word publishes may have come from a peer.
template <typename T, typename IsReady>
UCCL_DEVICE T poll(const T* word, IsReady is_ready) {
  if constexpr (kAcquireEmptiesSharedCache) {
    if (const T seen = load_relaxed<Scope::kSystem>(word); !is_ready(seen)) return seen;
  }
  return load_acquire<Scope::kSystem>(word);
}

// Waits until `judge` makes something other than zero of a word, and returns that, or zero if the
// group fails. The word's writer has an earlier ticket, and its own waits have deadlines. This
// acquires the release in raise_word() or in finish_layout().
template <typename T, typename Judge>
UCCL_DEVICE uint32_t await_word(Block block, const T* word, const char* awaited, Judge judge) {
  uint32_t verdict = 0;
  while (warp_index() == 0) {
    if (warp_thread() == 0) verdict = judge(poll(word, judge));
    if (ballot(warp_thread() == 0 && (verdict != 0 || has_failed(*block.call.state)))) break;
    nap(awaited);
  }
  return broadcast(block.shared.block, verdict);
}

UCCL_DEVICE bool await_at_least(Block block, const uint32_t* word, uint32_t goal,
                                const char* awaited) {
  return await_word(block, word, awaited, [=](uint32_t seen) { return seen >= goal; });
}

// One thread tells the host of a fault, unless the host has yet to take an earlier one.
UCCL_DEVICE void post_fault(Block block, const RoutingFault& fault) {
  // Acquires the release in Rank::take_routing_fault(), which acquires the one here.
  Status::Mailbox& mailbox = block.setup().status->mailbox;
  const uint32_t taken = load_acquire<Scope::kSystem>(&mailbox.taken);
  if (taken != load_relaxed<Scope::kSystem>(&mailbox.posted)) return;
  mailbox.fault = fault;
  store_release<Scope::kSystem>(&mailbox.posted, taken + 1);
}

// Publishes all that the block has written, with a word for which other blocks wait.
UCCL_DEVICE void raise_word(uint32_t* word, uint32_t value) {
  sync_block();
  if (thread_from_end() == 0) store_release<Scope::kDevice>(word, value);
}

}  // namespace
}  // namespace uccl_ep::gpu
