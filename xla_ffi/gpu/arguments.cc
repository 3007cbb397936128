// Flattens an operation's lists into a Call, and divides its scratch buffer and its layout.
#include "xla_ffi/gpu/arguments.h"

#include <algorithm>
#include <utility>

#include "xla_ffi/protocol/failures.h"

namespace uccl_ep::gpu {
namespace {

constexpr uint64_t kAlignment = 16;

// This deals out arrays one after another, from an address.
struct Divider {
  uintptr_t next;
  uint64_t alignment;

  template <typename T>
  void take(T*& array, uint64_t count) {
    next = round_up(next, alignment);
    array = reinterpret_cast<T*>(std::exchange(next, next + count * sizeof(T)));
  }

  void take(TokenSets& sets, const Call& call, bool forwarded) {
    const uint64_t words = uint64_t{call.ranks()} * call.set().words();
    take(sets.to, words);
    take(sets.via, forwarded ? words : 0);
    take(sets.from, words);
  }
};

// Returns a call that has only what the sizes of its arrays depend on.
Call outline(const BufferLayout& layout, const Shape& shape, Call::Kind kind) {
  const TokenSetLayout set{static_cast<uint32_t>(shape.tokens), layout.lanes};
  return {.kind = kind,
          .layout = layout,
          .forwarding = forwarding_of(layout, shape),
          .shape = shape,
          .sizes = {.ranks = IntegerDivisor(layout.ranks),
                    .lanes = IntegerDivisor(layout.lanes),
                    .local_experts = IntegerDivisor(std::max(shape.experts / layout.ranks, 1u)),
                    .lane_words = set.lane_words(),
                    .set_words = set.words()}};
}

// These two lay the arrays out from an address, and return where they end.
uintptr_t divide_scratch(Call& call, uintptr_t address) {
  Divider divider{address, kAlignment};
  Scratch& scratch = call.scratch;
  const uint64_t ranks = call.ranks(), experts = call.shape.experts;
  const RingOrder order{call.ranks(), call.lanes(), call.forwarding};
  divider.take(scratch.blocks_done, 1);
  divider.take(scratch.flows, call.flows());
  divider.take(scratch.limits, call.flows());
  divider.take(scratch.preambles, ranks * call.header().counts());
  divider.take(scratch.headers, ranks * call.header().words());
  divider.take(scratch.manifests, uint64_t{order.forwarder_groups()} * call.set().words());
  if (call.kind == Call::kRagged) {
    // It has no plan, so the parts of one that the headers read are here.
    divider.take(scratch.turns, call.flows());
    divider.take(call.plan_layout.sets.to, ranks * call.set().words());
    divider.take(call.plan_layout.slots_sent, ranks);
    divider.take(call.plan_layout.slots_held, ranks);
  }
  if (call.kind != Call::kDispatch) return divider.next;
  divider.take(scratch.sets, call, call.forwarding.any());
  divider.take(scratch.ordinals, call.shape.slots());
  divider.take(scratch.counts, uint64_t{call.expert_jobs()} * kTallyKeys);
  divider.take(scratch.bad, 2);
  divider.take(scratch.quotas, experts);
  divider.take(scratch.spans, experts);
  divider.take(scratch.tables, uint64_t{2} * call.table_words());
  return divider.next;
}

// A plan may be used in either mode, so this does not depend on Shape::forwarded.
uintptr_t divide_plan_layout(Call& call, uintptr_t address) {
  Divider divider{address, sizeof(int32_t)};
  PlanLayout& layout = call.plan_layout;
  divider.take(layout.sets, call, call.layout.forwarding.any());
  divider.take(layout.experts, call.local_experts() + 1);
  divider.take(layout.firsts, call.ranks() * (uint64_t{call.tokens()} + 1));
  layout.checked_words = (divider.next - address) / sizeof(int32_t);
  divider.take(layout.slots_sent, call.ranks());
  divider.take(layout.slots_held, call.ranks());
  divider.take(layout.checksum, 1);
  return divider.next;
}

// Adds one of a call's arrays to its list, and returns its index.
template <typename T>
uint32_t append(T (&list)[kMaxArrays], uint32_t& count, const T& item) {
  if (count == kMaxArrays) throw Error("a call on a GPU takes at most ", kMaxArrays, " arrays");
  list[count] = item;
  return count++;
}

void add_arrays(Call& call, const ScatterData& data) {
  ScatterArrays& arrays = call.scatter;
  for (const TokenVectors& vectors : data.vectors) {
    const uint32_t index = append(arrays.vectors, arrays.vector_count, vectors);
    call.offsets[index] = call.record.add_vector(vectors.wire_bytes());
    call.loops_back |= vectors.wire != Wire::kAsItIs && call.ranks() > 1;
  }
  for (const RowOutput& output : data.outputs) append(arrays.outputs, arrays.output_count, output);
}

void add_arrays(Call& call, const GatherData& data) {
  GatherArrays& arrays = call.gather;
  uint32_t operands = 0;
  for (const GatherData::Sum& sum : data.sums) {
    const uint32_t first = operands;
    size_t alignment = sum.type.bytes;
    for (const WeightedRows& operand : sum.operands) {
      append(arrays.operands, operands, operand);
      alignment |= reinterpret_cast<uintptr_t>(operand.rows);
    }
    const uint32_t index = append(arrays.sums, arrays.sum_count,
                                  {sum.out, sum.type, first, operands - first, alignment});
    call.offsets[index] = call.record.add_vector(sum.type.bytes);
  }
}

template <typename Data>
void add_records(Call& call, const Operation& operation, const Data& data) {
  const bool has_plan = call.kind != Call::kDispatch || call.waits();
  const auto layout_address = reinterpret_cast<uintptr_t>(operation.plan.layout);
  if (has_plan && operation.plan.layout_words < layout_words(call.layout, call.shape)) {
    throw failures::small_scratch();
  }
  if (layout_address % kAlignment != 0)
    throw Error("a Routing's arrays are not aligned to 16 bytes");
  call.plan = operation.plan;
  call.routing = operation.routing.value_or(Routing{});
  divide_plan_layout(call, layout_address);
  call.scalars = data.scalars;
  call.record = RecordLayout(call.shape.top_k, call.kind == Call::kDispatch, data.scalars.bytes);
  add_arrays(call, data);
}

// A stream's records are single units. A ring holds at least four chunks, unless it is tiny.
void add_records(Call& call, const Operation&, const RaggedData& data) {
  constexpr uint64_t kMostLag = 4;
  const uint64_t ring = call.layout.lane_bytes() / kUnit;
  const uint64_t chunk = std::clamp<uint64_t>(ring / 4, 1, kChunkBytes / kUnit);
  call.ragged = {data, static_cast<uint32_t>(chunk),
                 static_cast<uint32_t>(std::min(ring / chunk / 2, kMostLag))};
  call.plan.status = const_cast<int32_t*>(data.fault);  // Only a dispatch writes a status.
  const uint64_t longest = data.most_rows() * data.row_bytes;
  if (call.ranks() > 1 &&
      (call.ragged.chunks_for(longest, call.lanes()) + kMostLag) * call.flows() > INT32_MAX) {
    throw Error(longest,
                " bytes are too many for a group with buffer_bytes=", call.layout.buffer_bytes);
  }
}

Call::Kind kind_of(const Operation& operation) {
  if (operation.routing) return Call::kDispatch;
  if (std::holds_alternative<RaggedData>(operation.data)) return Call::kRagged;
  return std::holds_alternative<ScatterData>(operation.data) ? Call::kScatter : Call::kGather;
}

}  // namespace

uint64_t scratch_bytes(const BufferLayout& layout, const Shape& shape, Call::Kind kind) {
  Call call = outline(layout, shape, kind);
  return divide_scratch(call, kAlignment);  // This leaves room to align a buffer that is not.
}

uint64_t layout_words(const BufferLayout& layout, const Shape& shape) {
  Call call = outline(layout, shape, Call::kDispatch);
  return divide_plan_layout(call, 0) / sizeof(int32_t);
}

Call make_call(const BufferLayout& layout, const Operation& operation,
               std::string_view description) {
  Call call = outline(layout, operation.shape, kind_of(operation));
  if (operation.scratch.size() < scratch_bytes(layout, call.shape, call.kind)) {
    throw failures::small_scratch();
  }
  call.position = operation.position;
  call.stage = operation.stage;
  call.ticket = operation.ticket;
  call.form = operation.form;
  call.signature = Signature::of(0, description.data(), description.size());
  divide_scratch(call, reinterpret_cast<uintptr_t>(operation.scratch.data()));
  std::visit([&](const auto& data) { add_records(call, operation, data); }, operation.data);
  if (call.record.bytes > kMaxRecordBytes) {
    throw Error("a token on a GPU takes at most ", kMaxRecordBytes, " bytes, got ",
                call.record.bytes);
  }
  if (layout.ranks > 1 && call.record.bytes > layout.lane_bytes()) {
    throw failures::wide_record(layout, call.record.bytes);
  }
  call.sizes.units = IntegerDivisor(call.record.bytes / kUnit);
  if (call.forwards_in_start()) {
    call.forwarded_by_start = tokens_forwarded_by_start(layout, call.tokens(), call.record.bytes);
  }
  return call;
}

}  // namespace uccl_ep::gpu
