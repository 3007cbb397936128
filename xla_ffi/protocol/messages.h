// What a call sends: a header to every peer, and a record for each token and destination.
#pragma once

#include "xla_ffi/protocol/ring.h"

namespace uccl_ep {

inline constexpr uint32_t kUnitWords = kUnit / sizeof(int32_t);

// A signature says which call a rank is making. Ranks that differ stop before reading any payload.
struct Signature {
  uint64_t call = 0;    // The group has made this many calls before.
  uint64_t digest = 0;  // This covers the whole description.
  char text[176] = {};  // Error messages quote this start of the description.

  static constexpr Signature of(uint64_t call, const char* description, uint64_t length) {
    Signature signature{.call = call, .digest = 0xcbf29ce484222325};  // FNV-1a.
    for (uint64_t i = 0; i < length; ++i) {
      signature.digest = (signature.digest ^ static_cast<uint8_t>(description[i])) * 0x100000001b3;
      if (i + 1 < sizeof(text)) signature.text[i] = description[i];
    }
    return signature;
  }
};
static_assert(sizeof(Signature) % kUnit == 0);
inline constexpr uint32_t kSignatureWords = sizeof(Signature) / sizeof(int32_t);

// A slot is one of a token's K choices, and has the number token * K + k. Two ranks each sum this
// digest over the slots that one has at the other, to check that their routings belong together.
constexpr uint32_t slot_digest(uint32_t slot, uint32_t local_expert) {
  const uint64_t mixed = ((uint64_t{slot} << 32 | local_expert) + 1) * 0x9e3779b97f4a7c15;
  return static_cast<uint32_t>((mixed ^ mixed >> 32) * 0xd6e8feb86659fd93 >> 32);
}

// A header is 32-bit words, and these are their indices. The counts begin on a multiple of 16
// bytes, and the rest is padded to whole units. A manifest follows, which hosts.h describes.
//
//   | signature | first token with a bad id or -1, and that id | two digests, zero in a dispatch |
//   | records[lanes] | origins[lanes] | in a dispatch, the sender's slots for each expert |
struct HeaderLayout {
  static constexpr uint64_t kBadToken = kSignatureWords, kBadId = kBadToken + 1;
  static constexpr uint64_t kSlotsSent = kBadId + 1, kSlotsHeld = kSlotsSent + 1;
  static constexpr uint64_t kRecords = kSlotsHeld + 1;

  uint32_t lanes = 1;
  uint32_t experts = 0;  // This is zero except in a dispatch.

  // An origin is the low bits of a lane's count before the call's first record. Any records before
  // it belong to an abandoned start.
  constexpr uint64_t origins() const { return kRecords + lanes; }
  constexpr uint64_t counts() const { return round_up(origins() + lanes, 4); }
  constexpr uint64_t words() const { return round_up(counts() + experts, kUnitWords); }
  constexpr uint32_t units(uint64_t manifest_words) const {
    return static_cast<uint32_t>(words() + manifest_words) / kUnitWords;
  }
};

// Returns whether a peer holds the slots that we sent it, and sent the slots that we hold.
constexpr bool routings_match(uint32_t we_sent, uint32_t we_hold, uint32_t they_sent,
                              uint32_t they_hold) {
  return we_sent == they_hold && we_hold == they_sent;
}

struct Label {
  int32_t token;
  uint32_t stamp;  // These are the low bits of the call's number.
};

// A record is one token on its way to one rank, or the token's partial sum on the way back:
//
//   | label | ids[K], ordinals[K] if routed | scalars[K] | vector 0 | vector 1 | ...
//
// Only a dispatch is routed. A slot's ordinal counts its source's earlier slots for that expert.
struct RecordLayout {
  static constexpr uint64_t kIds = sizeof(Label);

  uint64_t ordinals, scalars, bytes;

  constexpr RecordLayout(uint64_t top_k, bool routed, uint64_t scalar_bytes)
      : ordinals(kIds + (routed ? 4 * top_k : 0)),
        scalars(ordinals + (routed ? 4 * top_k : 0)),
        bytes(round_up(scalars + top_k * scalar_bytes, kUnit)) {}

  // Appends a vector and returns its offset.
  constexpr uint64_t add_vector(uint64_t vector_bytes) {
    const uint64_t offset = bytes;
    bytes += round_up(vector_bytes, kUnit);
    return offset;
  }
};

}  // namespace uccl_ep
