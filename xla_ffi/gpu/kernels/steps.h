// Runs the steps of gpu/schedule.h, one part at a time, and says what each waits for.
#pragma once

#include "xla_ffi/gpu/kernels/headers.h"
#include "xla_ffi/gpu/kernels/jobs.h"
#include "xla_ffi/gpu/kernels/padding.h"
#include "xla_ffi/gpu/kernels/placement.h"
#include "xla_ffi/gpu/kernels/prologue_epilogue.h"

namespace uccl_ep::gpu {
namespace {

// `Mover` runs the jobs that move rows. Only a kernel that scatters has a dispatch's code.
template <typename Mover>
class Steps {
 public:
  UCCL_DEVICE explicit Steps(Block block)
      : block_(block), call_(block.call), progress_(block.progress()) {}

  // Returns false, to all threads of the block, if the group has failed.
  UCCL_DEVICE bool run(Step step) {
    if (step.kind == Step::kCredit) return settle_previous_call(block_);
    if (step.kind == Step::kOwed) return note_credit_owed(block_), true;
    if (step.kind == Step::kLayout || step.kind == Step::kKept) return lay_out(step);
    if (!await_layout()) return false;
    if (step.kind == Step::kRoom)
      return raise_word(&progress_.room, tokens_with_room(block_) + 1), true;
    if (step.kind == Step::kHeaders) return exchange_headers();
    if (step.kind == Step::kOverflow)
      return is_dispatch() && await_headers() && find_overflow(block_);
    return run_stage(step);
  }

 private:
  UCCL_DEVICE bool is_dispatch() const { return Mover::kScatters && call_.kind == Call::kDispatch; }
  UCCL_DEVICE bool is_local() const { return call_.phase == Phase::kLocal; }

  // ---- The layout ----

  UCCL_DEVICE bool lay_out(Step step) const {
    const bool kept = step.kind == Step::kKept;
    uint32_t checksum = 0;
    if (!kept && step.part == 0) {
      if (!begin_call(block_)) return false;
    } else {
      const uint32_t set_jobs = call_.set_jobs(kept), parts = step.parts - !kept;
      const uint32_t jobs = is_dispatch() ? set_jobs + (kept ? call_.ranks() : call_.expert_jobs())
                                          : call_.checksum_jobs(block_threads());
      for (uint32_t job = step.part - !kept; job < jobs; job += parts) {
        if (!is_dispatch()) {
          checksum += checksum_share(call_, job);
        } else if (job < set_jobs) {
          make_sets_of_our_tokens(block_, job, kept);
        } else if (kept) {
          make_set_of_source(block_, job - set_jobs);
        } else {
          number_slots(block_, job - set_jobs);
        }
      }
    }
    if (!kept) finish_layout(checksum);
    return true;
  }

  UCCL_DEVICE void finish_layout(uint32_t checksum) const {
    const uint64_t sum = block_sum(block_.shared.block, checksum);
    if (thread_index() == 0) add_release<Scope::kDevice>(&progress_.laid_out, sum << 32 | 1);
  }

  UCCL_DEVICE bool await_layout() {
    if (laid_out_ || is_local()) return true;
    enum Verdict : uint32_t { kPending, kWhole, kDamaged };
    const uint32_t verdict =
        await_word(block_, &progress_.laid_out, "the layout", [&](uint64_t word) {
          return static_cast<uint32_t>(word) < call_.schedule.parts[Step::kLayout] ? kPending
                 : word >> 32 == 0                                                 ? kWhole
                                                                                   : kDamaged;
        });
    if (verdict == kDamaged) block_.fail({Fault::kDamagedRouting});
    return laid_out_ = verdict == kWhole;
  }

  // ---- The headers ----

  UCCL_DEVICE bool exchange_headers() const {
    if (!(exchanges_headers(block_) ? Headers(block_).exchange() : await_credit(block_)))
      return false;
    if (!call_.waits()) return true;
    raise_word(&progress_.headers, Progress::kReceived);
    if (!is_dispatch()) return true;
    if (!place_rows(block_)) return false;
    raise_word(&progress_.headers, Progress::kPlaced);
    return true;
  }

  UCCL_DEVICE bool await_headers() {
    return has_headers_ = has_headers_ || await_at_least(block_, &progress_.headers,
                                                         Progress::kReceived, "the headers");
  }

  // ---- The pipeline ----

  UCCL_DEVICE uint32_t* turn_of(Step::Kind stage) const {
    return progress_.turns + (stage - Step::kSend);
  }

  UCCL_DEVICE bool run_stage(Step step) {
    const Schedule& schedule = call_.schedule;
    const uint32_t chunks =
        step.kind == Step::kReceive ? schedule.first_local_chunk : schedule.chunks;
    if (!is_local() && step.chunk >= chunks) return true;
    uint32_t end = call_.stage == Stage::kStart ? call_.forwarded_by_start : call_.tokens();
    if (!call_.waits()) {
      end = await_word(block_, &progress_.room, "the room to be counted",
                       [](uint32_t room) { return room; });
      if (end-- == 0) return false;
    }
    const Flows flows = Flows::of(block_, step.kind, end);
    const TokenRange tokens = is_local() ? TokenRange{schedule.first_local_token(), end}
                                         : schedule.tokens_in(step.chunk, flows.tokens);
    if (tokens.empty() && step.kind <= Step::kForward) return true;

    if (step.kind > Step::kSend && !is_local() && !await_chunk(step, tokens)) return false;
    if (!(step.kind == Step::kAdmit ? admit(step, flows, tokens) : move_rows(step, flows, tokens)))
      return false;
    // After the last chunk is admitted, only the end of the launch follows.
    if (is_local() || (step.kind == Step::kAdmit && step.chunk + 1 == chunks)) return true;
    return finish_part(step, flows, tokens);
  }

  // Chunks are admitted in order, and received once they have been.
  UCCL_DEVICE bool await_chunk(Step step, TokenRange tokens) {
    const uint32_t admitted = step.kind == Step::kReceive ? tokens.end
                              : step.kind == Step::kAdmit ? tokens.begin
                                                          : 0;
    if (admitted == 0) return await_headers();
    return await_at_least(block_, turn_of(Step::kAdmit), admitted, "a chunk to be admitted");
  }

  UCCL_DEVICE bool admit(Step step, const Flows& flows, TokenRange tokens) const {
    if (!is_dispatch()) return await_flows(block_, flows, tokens, 0, flows.groups);
    const uint32_t each = Arrivals::sources_at_once(call_);
    for (uint32_t source = step.part * each; source < call_.ranks(); source += step.parts * each) {
      if (!Arrivals(block_, source).enter(flows, tokens)) return false;
    }
    return true;
  }

  UCCL_DEVICE bool move_rows(Step step, const Flows& flows, TokenRange tokens) const {
    const bool pads = Mover::kScatters && is_local();
    const Mover mover(block_, flows);
    Padding padding(call_, step, pads);
    if (!for_each_job(block_, step, flows, tokens,
                      [&](const Job& job) { mover.run(step.kind, job); }))
      return false;
    if (pads) padding.run();
    return true;
  }

  // The last part of a chunk to finish publishes it, after the chunk before. That part has acquired
  // what the others wrote, so its one release at the system's scope covers their writes too.
  UCCL_DEVICE bool finish_part(Step step, const Flows& flows, TokenRange tokens) const {
    auto& counters = progress_.parts_done[step.kind - Step::kSend];
    if (!is_last(block_.shared.block, counters + step.chunk % (Schedule::kMaxWaitingBlocks + 1),
                 step.parts))
      return true;
    if (step.kind != Step::kAdmit) {
      const bool follows = tokens.begin > flows.tokens.begin;
      if (follows &&
          !await_at_least(block_, turn_of(step.kind), tokens.begin, "its turn to publish"))
        return false;
      if (!publish(block_, flows, tokens)) return false;
    }
    if (tokens.end < flows.tokens.end) raise_word(turn_of(step.kind), tokens.end);
    return true;
  }

  const Block block_;
  const Call& call_;
  Progress& progress_;
  bool laid_out_ = false, has_headers_ = false;
};

}  // namespace
}  // namespace uccl_ep::gpu
