// Which of the two buffer slots a call uses. With two, a call may start before the last finishes.
//
// A call that is split into a start and a finish keeps its buffer slot open in between. The finish
// has all the operands, and makes the whole call again if its ticket matches no open start. So a
// later call may abandon a start and take its buffer slot, which loses only time. Receivers skip
// what the abandoned start had sent.
#pragma once

#include "xla_ffi/protocol/layout.h"

namespace uccl_ep {

enum class Stage : uint32_t { kWhole, kStart, kFinish };

// A ticket ties a finish to the start with this number and this digest of shapes. It is never zero.
constexpr int32_t ticket_for(uint64_t call, uint32_t form) {
  return static_cast<int32_t>(slot_digest(static_cast<uint32_t>(call), form) | 1);
}

// The program gives a finish this ticket if its operands are not the ones that the start had. Some
// of the old bytes have been sent, and the peers will not make the call again, so it is an error.
inline constexpr int32_t kChangedOperandsTicket = INT32_MIN;

constexpr bool has_changed_operands(Stage stage, const int32_t* ticket) {
  return stage == Stage::kFinish && *ticket == kChangedOperandsTicket;
}

// Every rank makes the same calls in the same order, so all make the same choices.
struct BufferSlots {
  static constexpr uint32_t kNone = ~0u, kCount = BufferLayout::kBufferSlots;
  static_assert(kCount == 2);

  bool open[kCount] = {};
  Signature signatures[kCount];  // These belong to the open starts.

  // Returns the buffer slot whose start this call finishes, or kNone.
  constexpr uint32_t resumed_by(Stage stage, const int32_t* ticket, uint32_t form) const {
    for (uint32_t i = 0; stage == Stage::kFinish && i < kCount; ++i) {
      if (open[i] && *ticket == ticket_for(signatures[i].call, form)) return i;
    }
    return kNone;
  }

  // Calls alternate. If that would abandon a start, a call takes the free one, or else the older.
  constexpr uint32_t choose(uint64_t earlier_claims) const {
    const uint32_t next = earlier_claims % kCount, other = 1 - next;
    if (!open[next]) return next;
    return !open[other] || signatures[other].call < signatures[next].call ? other : next;
  }
};

// A start waits for no peer, with one exception. In a forwarded gather nothing can cross the
// network until the forwarders have their manifests and their local peers' sums. So that start
// exchanges the headers in full, and sends and forwards exactly this many tokens. That leaves the
// forward rings empty, and fits the lanes, which are not read until the finish. If any tokens are
// left, the finish exchanges the same headers again, because it needs the manifests.
constexpr uint32_t tokens_forwarded_by_start(const BufferLayout& layout, uint32_t tokens,
                                             uint64_t record_bytes) {
  return static_cast<uint32_t>(smaller(tokens, layout.tokens_that_fit(record_bytes)));
}

}  // namespace uccl_ep
