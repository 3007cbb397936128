// Chooses a call's chunks, the lags between its stages, and the parts of each step.
#include "xla_ffi/gpu/schedule.h"

#include <algorithm>

#include "proxy/os/error.h"
#include "xla_ffi/gpu/call.h"

namespace uccl_ep::gpu {
namespace {

// benchmarks/gpu_model.py shows the effect of each of these constants.

// A long call's chunks have about this many bytes for one peer, and at most kMaxDepth are in
// flight.
constexpr uint64_t kChunkTargetBytes = 1 << 20;
constexpr uint32_t kMaxDepth = 8;

// Each chunk has a fixed cost, so with small rings the pipeline is shallower and its chunks larger.
constexpr uint64_t kLeastDepth = 3, kLeastChunkTokens = 16;

// In a long call a warp has about this many jobs in each part, which share the part's waits.
// A gather that is not forwarded has more.
constexpr uint64_t kJobsPerWarp = 2, kDirectSumsPerWarp = 3;

// A short call has at most this many bytes for one peer. If it is forwarded, it has a few chunks.
constexpr uint64_t kShortBytes = 4 << 20, kShortChunks = 8, kLeastChunkBytes = 250 << 10;

// A strip of a sum is at least this wide, so that its warp has enough of each row in flight.
constexpr uint64_t kLeastStripBytes = 2048;

// At most this many blocks of the local phase make the token sets of a dispatch's sources.
constexpr uint32_t kMostSetParts = 8;

// Returns how many tokens may be in flight. A CPU peer returns its credit late.
uint64_t window_of(const Call& call) {
  if (call.ranks() == 1) return UINT32_MAX;
  const uint64_t withheld = std::min(kChunkBytes, call.layout.lane_bytes() / 4);
  return call.layout.tokens_that_fit(call.record.bytes, withheld);
}

uint32_t chunk_tokens_of(const Call& call) {
  const uint64_t tokens = call.tokens(), bytes = call.record.bytes;
  uint64_t chunk = tokens;
  if (call.ranks() > 1 && !is_short(call)) {
    const uint64_t window = window_of(call);
    chunk = std::max(window / kMaxDepth, std::min(window / kLeastDepth, kLeastChunkTokens));
    chunk = std::min(chunk, kChunkTargetBytes / bytes);
  } else if (call.forwarding.any()) {
    // A forwarded token takes two links, one after the other. With several chunks, both are busy.
    chunk =
        divide_up(tokens, std::clamp<uint64_t>(tokens * bytes / kLeastChunkBytes, 1, kShortChunks));
  }
  return static_cast<uint32_t>(std::max<uint64_t>(chunk, 1));
}

void add_local_steps(Schedule& schedule, const Call& call, Grid grid) {
  if (call.kind == Call::kDispatch) {
    schedule.parts[Step::kKept] =
        call.set_jobs(true) + std::min<uint32_t>(call.ranks(), kMostSetParts);
  }
  schedule.parts[Step::kOwed] = 1;
  const uint32_t parts = grid.blocks - std::min(schedule.parts_of(0, Step::kSend), grid.blocks / 2);
  schedule.parts[Step::kReceive] = parts;
  schedule.lags[Step::kReceive] = 0;
  schedule.rounds = 1;

  // One strip more than the rows need leaves a warp free for the labels and the scalars.
  const uint64_t needed = std::max<uint64_t>(call.record.bytes / kLeastStripBytes, 1);
  const uint32_t tokens = std::max(call.tokens() - schedule.first_local_token(), 1u);
  schedule.strips = std::clamp<uint64_t>(parts * grid.block_warps / tokens, 1, needed + 1);
}

void add_opening_steps(Schedule& schedule, const Call& call, Grid grid) {
  const bool dispatch = call.kind == Call::kDispatch;
  const uint32_t jobs = dispatch ? call.expert_jobs() + call.set_jobs(false)
                                 : call.checksum_jobs(grid.block_warps * grid.warp_size);
  schedule.parts[Step::kLayout] = 1 + std::clamp(grid.blocks - 1, 1u, jobs);
  schedule.parts[Step::kCredit] = schedule.parts[Step::kHeaders] = 1;
  schedule.parts[Step::kRoom] = !call.waits();
  schedule.parts[Step::kOverflow] = dispatch && call.waits();
}

void add_stages(Schedule& schedule, const Call& call, Grid grid) {
  const uint32_t chunk = schedule.chunk_tokens, chunks = schedule.chunks;
  const bool gathers = call.kind == Call::kGather, receives = call.stage != Stage::kStart;

  // A short call spreads a chunk over the blocks that the opening steps leave, or over half of them
  // if another chunk can use the rest.
  const uint32_t taken = schedule.parts_of(Step::kCredit, Step::kSend);
  const uint32_t free = grid.blocks > taken ? grid.blocks - taken : 1;
  const auto parts_for = [&](uint32_t jobs_per_token, uint32_t jobs_per_warp) {
    const uint32_t jobs = chunk * jobs_per_token;
    const uint32_t parts = is_short(call) ? std::min(jobs, free / std::min(chunks, 2u))
                                          : divide_up(jobs, jobs_per_warp * grid.block_warps);
    return std::clamp(parts, 1u, free);
  };
  const uint32_t sources = std::min<uint32_t>(call.ranks(), call.shape.top_k);
  const uint32_t sends = gathers && !call.forwarding.any() ? kDirectSumsPerWarp : kJobsPerWarp;
  if (call.ranks() > 1) schedule.parts[Step::kSend] = parts_for(gathers ? sources : 1, sends);
  if (call.forwarding.any() && call.waits()) {
    schedule.parts[Step::kForward] = parts_for(call.forwarding.sources, kJobsPerWarp);
  }
  if (!receives) return;
  schedule.warps_per_source = std::min(divide_up(chunk, grid.warp_size), grid.block_warps);
  const uint32_t admitting = divide_up(call.ranks(), grid.block_warps / schedule.warps_per_source);
  schedule.parts[Step::kAdmit] =
      call.kind == Call::kDispatch ? std::min(admitting, grid.blocks) : 1;

  // A gather's job here has several rows.
  if (schedule.first_local_chunk == 0) return;
  schedule.parts[Step::kReceive] = gathers ? parts_for(1, 1) : parts_for(sources, kJobsPerWarp);
}

// A chunk must be received fewer than `depth` rounds after it was sent, or the rings could fill.
// Within that, each link that a token takes gets a few rounds, so that blocks seldom wait for it.
void add_lags(Schedule& schedule, const Call& call) {
  uint32_t* const lags = schedule.lags;
  const bool forwarded = call.forwarding.any();
  if (is_short(call)) {
    lags[Step::kForward] = std::min(schedule.chunks - 1, 2u);
    lags[Step::kAdmit] = 2 * lags[Step::kForward];
    return;  // The local phase receives every chunk.
  }
  const auto depth =
      static_cast<uint32_t>(smaller(window_of(call) / schedule.chunk_tokens, kMaxDepth));
  lags[Step::kForward] = forwarded ? depth * 3 / 8 : 0;
  lags[Step::kAdmit] = depth * (forwarded ? 6 : 3) / 8;
  lags[Step::kReceive] = depth * (forwarded ? 7 : 4) / 8;

  // Once nothing is left to write to a peer, the whole GPU receives what remains.
  const uint32_t left = lags[Step::kReceive] - lags[Step::kForward] + 1;
  schedule.first_local_chunk = schedule.chunks - std::min(left, schedule.chunks);
}

}  // namespace

bool is_short(const Call& call) {
  return call.tokens() <= window_of(call) && call.tokens() * call.record.bytes <= kShortBytes;
}

Schedule make_schedule(const Call& call, Grid grid) {
  Schedule schedule{.chunk_tokens = chunk_tokens_of(call), .strips = 1};
  schedule.chunks = std::max(divide_up(call.tokens(), schedule.chunk_tokens), 1u);
  add_lags(schedule, call);
  if (call.phase == Phase::kLocal) {
    add_local_steps(schedule, call, grid);
  } else {
    add_opening_steps(schedule, call, grid);
    add_stages(schedule, call, grid);
    schedule.rounds = schedule.chunks +
                      schedule.lags[call.stage == Stage::kStart ? Step::kForward : Step::kAdmit];
  }
  if (schedule.tickets() > INT32_MAX) {
    throw Error(call.shape.tokens,
                " tokens are too many for a group with buffer_bytes=", call.layout.buffer_bytes);
  }
  return schedule;
}

}  // namespace uccl_ep::gpu
