// The arguments of the kernels: one call, and its working memory in a buffer from XLA.
//
// In array shapes, R counts ranks, T tokens, K the top-k, E experts, El local experts and C rows.
// A pair is `rank * lanes + lane`, for every rank including this one.
#pragma once

#include "xla_ffi/gpu/divisor.h"
#include "xla_ffi/gpu/plan_layout.h"
#include "xla_ffi/gpu/state.h"
#include "xla_ffi/protocol/ragged.h"

namespace uccl_ep::gpu {

enum class Kernel {
  kScatter,  // This copies tokens to rows.
  kGather,   // This sums rows to tokens.
  kRagged,   // This copies slices of rows.
  kProbe,    // This is no part of a call. It feeds a FIFO, to measure it.
};
inline constexpr uint32_t kKernels = 4;

constexpr const char* name_of(Kernel kernel) {
  constexpr const char* kNames[kKernels] = {"scatter", "gather", "ragged", "probe"};
  return kNames[static_cast<int>(kernel)];
}

// A block has at least two warps and at most this many threads. With 512, each thread on an NVIDIA
// GPU would have 128 registers, which is slightly too few for a gather.
inline constexpr uint32_t kMaxThreads = 384;
inline constexpr uint32_t kMaxArrays = 16;  // One call may have this many arrays of each kind.
inline constexpr uint64_t kMaxRecordBytes = 1 << 30;

// One block tallies this many experts or ranks at once.
inline constexpr uint32_t kTallyKeys = 32;

// A flow is the records of one call on one ring. They begin where the ring's mark then stood.
struct Flow {
  struct alignas(16) Records {
    std::byte* data;  // This is null if the call does not use the ring.
    uint32_t size, position;
  } records;
  const uint64_t* limit;
  uint64_t count;

  constexpr RingMark origin() const { return {count, records.position}; }
};

struct Scratch {
  uint32_t* blocks_done;  // This counts the blocks of the local phase.
  Flow* flows;            // They are in the order of the rings in Setup::rings.
  uint64_t* limits;       // These are limits that a block has read, so that others need not.
  int32_t* preambles;     // [R, header words before the counts]: our headers, less the signature.
  int32_t* headers;       // [R, header words]: each rank's header for us.
  TokenWord* manifests;   // [sources, 1 + local ranks] sets, from the ranks that we forward for.
  uint32_t* turns;        // In a ragged all-to-all, each flow has published this many chunks.

  // Only a dispatch has the rest. Its token sets are those from before any slot is dropped.
  TokenSets sets;
  int32_t* ordinals;  // [T, K]
  int32_t* counts;    // [E]: our slots for each expert, padded with zeros.
  int32_t* bad;       // [2]: the first token with a bad id or -1, and that id.
  int32_t* quotas;    // [E]: a slot of ours is dropped unless its ordinal is below this.
  RowSpan* spans;     // [R, El]: each source's rows of each local expert.
  int32_t* tables;    // [2, table_words()] stand in for shared memory, if that is too small.
};

struct ScatterArrays {
  TokenVectors vectors[kMaxArrays];
  RowOutput outputs[kMaxArrays];
  uint32_t vector_count, output_count;
};

struct GatherArrays {
  struct Sum {
    std::byte* out;
    RowType type;
    uint32_t first_operand, operands;
    size_t alignment;  // The addresses of the operands and the size of a row, ORed together.
  };

  Sum sums[kMaxArrays];
  WeightedRows operands[kMaxArrays];
  uint32_t sum_count;
};

struct RaggedCall {
  RaggedData data;
  uint32_t chunk_units, most_lag;  // kernels/ragged.h describes these.

  // Returns how many chunks the busiest lane has of a stream of this many bytes.
  constexpr uint64_t chunks_for(uint64_t bytes, uint32_t lanes) const {
    const uint64_t each = kUnit * lanes * chunk_units;
    return (bytes + each - 1) / each;
  }
};

struct Call {
  enum Kind : uint32_t { kDispatch, kScatter, kGather, kRagged };

  State* state;
  const int32_t* position;
  Kind kind;
  Stage stage;
  int32_t* ticket;
  uint32_t form;
  Phase phase;
  Schedule schedule;
  BufferLayout layout;
  ForwardingCounts forwarding;  // These are zero unless the call is forwarded.
  uint32_t forwarded_by_start;  // This is tokens_forwarded_by_start(), in a forwarded gather.
  bool loops_back;              // Our own tokens go through a ring too, to be quantised only once.
  Shape shape;
  struct {
    IntegerDivisor ranks, lanes, local_experts, units;
    uint32_t lane_words, set_words;
  } sizes;  // The methods below return these, which the host has worked out.
  Plan plan;
  PlanLayout plan_layout;
  Routing routing;
  Scalars scalars;
  RecordLayout record{0, false, 0};
  uint64_t offsets[kMaxArrays];  // Each vector or sum begins here in a record.
  Scratch scratch;
  Signature signature;  // This lacks the call's number, which lives on the device.
  ScatterArrays scatter;
  GatherArrays gather;
  RaggedCall ragged;

  constexpr const IntegerDivisor& ranks() const { return sizes.ranks; }
  constexpr const IntegerDivisor& lanes() const { return sizes.lanes; }
  constexpr uint32_t tokens() const { return shape.tokens; }
  constexpr uint32_t pairs() const { return ranks() * lanes(); }
  constexpr const IntegerDivisor& local_experts() const { return sizes.local_experts; }
  constexpr const IntegerDivisor& units() const { return sizes.units; }
  constexpr uint32_t flows() const { return RingOrder{ranks(), lanes(), forwarding}.count(); }
  constexpr uint32_t table_words() const { return 2 * (shape.experts + local_experts()); }
  constexpr TokenSetLayout set() const { return {tokens(), lanes()}; }
  constexpr HeaderLayout header() const {
    return {lanes(), kind == kDispatch ? static_cast<uint32_t>(shape.experts) : 0};
  }

  constexpr bool forwards_in_start() const { return kind == kGather && forwarding.any(); }
  constexpr bool waits() const { return stage != Stage::kStart || forwards_in_start(); }
  constexpr bool is_last_launch() const { return phase == Phase::kLocal || stage == Stage::kStart; }

  // The layout step has these jobs. In the first kind, bad ids count as one more expert.
  constexpr uint32_t expert_jobs() const { return shape.experts / kTallyKeys + 1; }
  constexpr uint32_t set_jobs(bool for_plan) const {
    return divide_up(ranks(), kTallyKeys) * (1 + (for_plan ? layout.forwarding : forwarding).any());
  }
  constexpr uint32_t checksum_jobs(uint32_t block_threads) const {
    uint32_t jobs = 0;
    for (uint32_t array = 0; array < PlanArray::kCount; ++array) {
      jobs += plan_array(array).jobs(block_threads);
    }
    return jobs;
  }

  constexpr PlanArray plan_array(uint32_t array) const {
    const uint64_t rows = shape.capacity;
    switch (array) {
      case PlanArray::kIds:
        return {plan.ids, static_cast<uint64_t>(shape.slots()), -1};
      case PlanArray::kArrivals:
        return {plan.arrivals, 2 * rows, -1};
      case PlanArray::kSourceStarts:
        return {plan.source_starts, ranks() + 1, 0};
      case PlanArray::kExpertIndex:
        return {plan.expert_index, rows, -1};
      default:
        return {plan.layout, plan_layout.checked_words, 0};
    }
  }
};
static_assert(sizeof(Call) <= 4096, "more than a kernel can take as its arguments");

// Each warp pushes `rounds` times, from `lanes` threads at once. If `posted` is not null, the warp
// waits after each time for that counter to count all the pushes so far.
struct ProbeCall {
  State* state;
  Command command;
  uint32_t rounds, lanes, warps;
  const uint64_t* posted;
};

}  // namespace uccl_ep::gpu
