// Makes the self-test's inputs and operations, and checks its results.
//
// Each rank has one expert. Token `peer * lanes + lane` goes to `peer` on that lane, and there
// takes row `source * lanes + lane`.
#include "xla_ffi/runtime/self_test.h"

#include <algorithm>
#include <cstring>

#include "xla_ffi/cpu/exchange.h"
#include "xla_ffi/cpu/processor.h"
#include "xla_ffi/gpu/arguments.h"

namespace uccl_ep {
namespace {

float self_test_weight(uint32_t sender, uint32_t token) {
  return static_cast<float>(1 + slot_digest(token, sender) % 4096);
}

// Returns what the CPU kernels make of a bfloat16 row on an FP8 wire.
std::vector<uint16_t> through_fp8(std::vector<uint16_t> row) {
  const cpu::RowKernels::Arithmetic& arithmetic = cpu::arithmetic(Element::kBF16);
  const Fp8Row format{row.size()};
  std::vector<cpu::CacheLine> lines(format.bytes() / sizeof(cpu::CacheLine) + 1);
  auto* const wire = reinterpret_cast<std::byte*>(lines.data());
  auto* const values = reinterpret_cast<std::byte*>(row.data());
  arithmetic.quantise(wire, values, format, Wire::kFp8);
  arithmetic.dequantise(values, wire, format);
  return row;
}

// Compares entry `index` of `array`, and returns an empty string if it is right.
template <typename T>
std::string describe_difference(const char* name, const std::byte* array, size_t index,
                                const std::vector<T>& values) {
  const auto expected = std::as_bytes(std::span(values));
  const std::byte* const found = array + index * expected.size();
  const auto [right, wrong] = std::mismatch(expected.begin(), expected.end(), found);
  if (right == expected.end()) return "";
  return concat("byte ", wrong - found, " of ", name, " is ", std::to_integer<int>(*wrong),
                " and should be ", std::to_integer<int>(*right));
}

}  // namespace

SelfTest::SelfTest(const BufferLayout& layout, std::span<const uint32_t> host_of, uint32_t rank,
                   bool on_device)
    : layout_(layout), rank_(rank), hosts_(host_of, layout.ranks, rank) {
  RecordLayout record(1, true, sizeof(float));
  const uint64_t widest = layout.ranks > 1 ? layout.lane_bytes() : UINT64_MAX;
  if (widest <= record.bytes) throw failures::wide_record(layout, record.bytes + kUnit);
  type_ = {smaller(kMostChannels * sizeof(uint16_t), widest - record.bytes), Element::kBF16};
  record.add_vector(type_.bytes);
  record.add_vector(type_.as_fp8().bytes());
  with_fp8_ = record.bytes <= widest;
  trips_.push_back(place_trip(false, on_device));
  if (layout.forwarding.any()) trips_.push_back(place_trip(true, on_device));
}

SelfTest::Trip SelfTest::place_trip(bool forwarded, bool on_device) {
  const auto ranks = static_cast<int32_t>(layout_.ranks);
  const auto count = static_cast<int32_t>(layout_.ranks * layout_.lanes);
  const Shape shape{
      .tokens = count, .top_k = 1, .experts = ranks, .capacity = count, .forwarded = forwarded};
  const size_t layout_words = on_device ? gpu::layout_words(layout_, shape) : 0;
  const size_t scratch_bytes =
      on_device ? std::max(gpu::scratch_bytes(layout_, shape, gpu::Call::kDispatch),
                           gpu::scratch_bytes(layout_, shape, gpu::Call::kScatter))
                : 4 * cpu::dispatch_scratch_words(layout_, count, ranks);
  const auto take = [&](size_t bytes) {
    return std::exchange(bytes_, bytes_ + round_up(bytes, kUnit));
  };
  const auto words = [&](size_t n) { return take(n * sizeof(int32_t)); };
  const auto rows = [&] { return take(count * type_.bytes); };
  return {.shape = shape,
          .requested_ids = words(count),
          .weights = words(count),
          .tokens = rows(),
          .expert_rows = rows(),
          .row_weights = words(count),
          .rows = rows(),
          .fp8_rows = rows(),
          .sums = rows(),
          .ids = words(count),
          .arrivals = take(count * sizeof(Arrival)),
          .source_starts = words(ranks + 1),
          .expert_index = words(count),
          .status = words(1),
          .group_sizes = words(1),
          .demand = words(1),
          .capacity_needed = words(1),
          .layout = take(4 * layout_words),
          .layout_words = layout_words,
          .scratch = take(scratch_bytes),
          .scratch_bytes = scratch_bytes};
}

// The magnitudes run from 2^-23 to 2^9, so in FP8 some are subnormal and some round to zero.
std::vector<uint16_t> SelfTest::row_from(uint32_t sender, uint32_t index, const Trip& trip,
                                         bool returning) const {
  constexpr uint32_t kSignAndLowBits = 0x8fff, kLeastExponent = 104 << 7;
  const uint32_t seed = slot_digest(index, 4 * sender + 2 * trip.shape.forwarded + returning);
  std::vector<uint16_t> row(type_.bytes / sizeof(uint16_t));
  for (uint32_t channel = 0; channel < row.size(); ++channel) {
    row[channel] = (slot_digest(seed, channel) & kSignAndLowBits) + kLeastExponent;
  }
  return row;
}

// The combine has rows of its own, so that a fault in the dispatch is not blamed on it.
void SelfTest::write_inputs(std::byte* block) const {
  for (const Trip& trip : trips_) {
    for (int32_t i = 0; i < trip.shape.tokens; ++i) {
      const auto write = [&](size_t array, const void* entry, size_t bytes) {
        std::memcpy(block + array + i * bytes, entry, bytes);
      };
      const int32_t id = i / layout_.lanes;
      const float weight = self_test_weight(rank_, i);
      write(trip.requested_ids, &id, sizeof(id));
      write(trip.weights, &weight, sizeof(weight));
      write(trip.tokens, row_from(rank_, i, trip, false).data(), type_.bytes);
      write(trip.expert_rows, row_from(rank_, i, trip, true).data(), type_.bytes);
    }
  }
}

std::vector<SelfTest::Step> SelfTest::steps(std::byte* block) const {
  const auto words = [&](size_t array) { return reinterpret_cast<int32_t*>(block + array); };
  std::vector<Step> steps;
  for (const Trip& trip : trips_) {
    const Plan plan{.ids = words(trip.ids),
                    .arrivals = reinterpret_cast<Arrival*>(block + trip.arrivals),
                    .source_starts = words(trip.source_starts),
                    .expert_index = words(trip.expert_index),
                    .status = words(trip.status),
                    .layout = words(trip.layout),
                    .layout_words = trip.layout_words};
    const Routing routing{.requested_ids = words(trip.requested_ids),
                          .drop = false,
                          .group_sizes = words(trip.group_sizes),
                          .demand = words(trip.demand),
                          .capacity_needed = words(trip.capacity_needed)};
    ScatterData scatter{.vectors = {{block + trip.tokens, type_}},
                        .outputs = {{RowOutput::kCopy, 0, nullptr, block + trip.rows}},
                        .scalars = {block + trip.weights, block + trip.row_weights, sizeof(float)}};
    if (with_fp8_) {
      scatter.vectors.push_back({block + trip.tokens, type_, Wire::kFp8});
      scatter.outputs.push_back({RowOutput::kCopy, 1, nullptr, block + trip.fp8_rows});
    }
    const GatherData gather{
        .sums = {{{{block + trip.expert_rows, nullptr}}, block + trip.sums, type_}}};
    const std::span scratch(block + trip.scratch, trip.scratch_bytes);
    const std::string prefix = concat("the self-test's ", trip.shape.forwarded ? "forwarded " : "");
    steps.push_back({prefix + "dispatch", {trip.shape, plan, routing, scatter, scratch}});
    steps.push_back({prefix + "combine", {trip.shape, plan, {}, gather, scratch}});
  }
  return steps;
}

std::optional<SelfTest::Mismatch> SelfTest::check(const std::byte* block) const {
  for (const Trip& trip : trips_) {
    if (auto mismatch = check_dispatch(block, trip)) return mismatch;
    if (auto mismatch = check_combine(block, trip)) return mismatch;
  }
  return std::nullopt;
}

std::optional<SelfTest::Mismatch> SelfTest::check_dispatch(const std::byte* block,
                                                           const Trip& trip) const {
  for (int32_t row = 0; row < trip.shape.capacity; ++row) {
    const uint32_t source = row / layout_.lanes,
                   token = rank_ * layout_.lanes + row % layout_.lanes;
    const std::vector<uint16_t> sent = row_from(source, token, trip, false);
    std::string what = describe_difference("a dispatched row", block + trip.rows, row, sent);
    if (what.empty()) {
      what = describe_difference("a dispatched weight", block + trip.row_weights, row,
                                 std::vector{self_test_weight(source, token)});
    }
    if (what.empty() && with_fp8_) {
      what = describe_difference("a row that was dispatched as FP8", block + trip.fp8_rows, row,
                                 through_fp8(sent));
    }
    if (what.empty()) continue;
    const uint32_t forwarder = trip.shape.forwarded ? hosts_.hops[source].forwarder : Hop::kNone;
    if (forwarder == Hop::kNone || forwarder == rank_) return Mismatch{source, {}, what};
    return Mismatch{source, forwarder, what};
  }
  return std::nullopt;
}

std::optional<SelfTest::Mismatch> SelfTest::check_combine(const std::byte* block,
                                                          const Trip& trip) const {
  for (int32_t token = 0; token < trip.shape.tokens; ++token) {
    const uint32_t peer = token / layout_.lanes,
                   row = rank_ * layout_.lanes + token % layout_.lanes;
    const std::string what = describe_difference("a combined row", block + trip.sums, token,
                                                 row_from(peer, row, trip, true));
    if (what.empty()) continue;
    const uint32_t via = trip.shape.forwarded ? hosts_.hops[peer].via : peer;
    return via == peer ? Mismatch{peer, {}, what} : Mismatch{peer, via, what};
  }
  return std::nullopt;
}

}  // namespace uccl_ep
