// A ragged all-to-all, which copies slices of one array's rows into an array on each peer.
//
// The slices for one peer travel as one stream of bytes, with no labels and no gaps, and each lane
// carries an equal share of that stream. Both ends know the sizes beforehand.
#pragma once

#include "xla_ffi/protocol/plan.h"

namespace uccl_ep {

// These are the slices of one array that go to one peer, or come from it.
struct Slices {
  // A run is bytes that lie side by side both in the stream and in the array.
  struct Run {
    std::byte* data;  // This is null if the slice does not lie within the array.
    uint64_t bytes;
  };

  // A lane carries these units of the stream.
  struct Share {
    uint64_t first, units;
  };

  std::byte* array;
  const int32_t* offsets;  // Each slice begins at this row of the array.
  const int32_t* ends;     // Each slice ends at this row of the stream.
  uint64_t row_bytes;
  uint32_t count, array_rows;
  uint32_t most_rows;  // No valid stream is longer.

  constexpr uint32_t end_of(uint32_t slice) const { return static_cast<uint32_t>(ends[slice]); }
  constexpr uint32_t rows() const {
    return static_cast<uint32_t>(smaller(end_of(count - 1), most_rows));
  }
  constexpr uint64_t bytes() const { return rows() * row_bytes; }

  constexpr Share share_of(uint32_t lane, uint32_t lanes) const {
    const uint64_t units = (bytes() + kUnit - 1) / kUnit, first = units * lane / lanes;
    return {first, units * (lane + 1) / lanes - first};
  }

  // Returns the run that begins at byte `at` of the stream, which must be less than bytes().
  constexpr Run run_at(uint64_t at) const {
    const uint32_t slice =
        partition_point(0, count - 1, [&](uint32_t i) { return end_of(i) * row_bytes <= at; });
    const uint32_t begin = slice > 0 ? end_of(slice - 1) : 0, end = end_of(slice);
    const uint64_t offset = static_cast<uint32_t>(offsets[slice]);
    const bool within = offset + (end - begin) <= array_rows;
    return {within ? array + offset * row_bytes + (at - begin * row_bytes) : nullptr,
            end * row_bytes - at};
  }
};

struct RaggedData {
  std::byte *in, *out;
  uint64_t row_bytes;
  uint32_t in_rows, out_rows, ranks, slices;
  const int32_t* table;  // [sent or received, offsets or ends, ranks, slices]

  // These are the fields of a RoutingFault. Unless its status is zero, the rank reports it,
  // discards what it receives and fills `out` with NaN. Its peers are served all the same.
  const int32_t* fault;

  constexpr Slices with(uint32_t peer, bool outbound) const {
    const uint64_t each = uint64_t{ranks} * slices;
    const int32_t* offsets = table + (outbound ? 0 : 2 * each) + uint64_t{peer} * slices;
    return {outbound ? in : out,           offsets,    offsets + each, row_bytes, slices,
            outbound ? in_rows : out_rows, most_rows()};
  }
  constexpr Slices sent_to(uint32_t peer) const { return with(peer, true); }
  constexpr Slices received_from(uint32_t peer) const { return with(peer, false); }
  constexpr uint32_t most_rows() const { return in_rows < out_rows ? out_rows : in_rows; }
  constexpr uint64_t out_bytes() const { return out_rows * row_bytes; }
  constexpr bool has_fault() const { return fault[0] != kRoutingOk; }
};

}  // namespace uccl_ep
