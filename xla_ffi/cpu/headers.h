// Sends a call's header and manifest to every peer, and receives theirs.
//
// Headers have rings of their own, so they never queue behind payload. They move a unit at a time,
// so they may be longer than those rings.
#pragma once

#include <cstring>
#include <span>
#include <vector>

#include "xla_ffi/cpu/manifest.h"
#include "xla_ffi/cpu/rings.h"
#include "xla_ffi/protocol/failures.h"

namespace uccl_ep::cpu {

class Headers {
 public:
  struct Options {
    uint32_t buffer_slot;
    Signature signature;
    HeaderLayout layout;
    std::span<int32_t> memory;  // This holds a header for each rank. If empty, it is allocated.
    ManifestLayout manifest;    // This is the layout between a source and its forwarder.
  };

  Headers(Rings& rings, const Options& options)
      : rings_(rings),
        buffer_slot_(options.buffer_slot),
        layout_(options.layout),
        own_memory_(options.memory.empty() ? rings.layout().ranks * layout_.words() : 0),
        headers_(options.memory.empty() ? own_memory_ : options.memory),
        records_(rings.layout().ranks * layout_.lanes),
        peers_(rings.layout().ranks),
        unsent_(rings.peers()),
        awaited_(rings.peers()) {
    int32_t* ours = of(rings.rank());
    std::fill_n(ours, layout_.words(), 0);
    std::memcpy(ours, &options.signature, sizeof(Signature));
    ours[HeaderLayout::kBadToken] = -1;
    if (options.manifest.sets() > 0) allocate_manifests(options.manifest);
  }

  // Our own header has what all peers get. A peer's is valid once all have arrived.
  int32_t* of(uint32_t rank) { return headers_.data() + rank * layout_.words(); }
  const Manifest& manifest_from(uint32_t peer) const { return peers_[peer].inbound; }

  // These differ by peer, and must be filled before send().
  uint32_t& slots_sent(uint32_t peer) { return peers_[peer].slots_sent; }
  uint32_t& slots_held(uint32_t peer) { return peers_[peer].slots_held; }
  int32_t& records(uint32_t peer, uint32_t lane) { return records_[peer * layout_.lanes + lane]; }
  Manifest& manifest_to(uint32_t peer) { return peers_[peer].outbound; }

  // begin() makes a header due in each direction, and omit() says that none is. A finish that
  // calls neither goes on with the headers that its start began.
  void begin() {
    for (uint32_t peer : rings_.peers()) {
      backlog(peer).out += units(peers_[peer].outbound);
      backlog(peer).in += units(peers_[peer].inbound);
    }
  }
  void omit() { unsent_.clear(), awaited_.clear(); }

  // Returns whether anything moved.
  bool send() {
    bool moved = false;
    std::erase_if(unsent_, [&](uint32_t peer) {
      moved |= send_to(peer);
      return backlog(peer).out == 0;
    });
    return moved;
  }

  // Returns whether anything moved, and throws if a peer disagrees.
  bool receive() {
    bool moved = false;
    const size_t accepted = std::erase_if(awaited_, [&](uint32_t peer) {
      moved |= receive_from(peer);
      return backlog(peer).in == 0 && accept(peer);
    });
    return moved || accepted > 0;
  }

  const std::vector<uint32_t>& unsent() const { return unsent_; }
  const std::vector<uint32_t>& awaited() const { return awaited_; }

 private:
  struct Peer {
    uint32_t slots_sent = 0, slots_held = 0;  // These are sums of slot_digest().
    Manifest outbound, inbound;
  };

  void allocate_manifests(const ManifestLayout& forwarded) {
    const ManifestLayout direct{forwarded.set, forwarded.dispatch, 0};
    const auto for_each_manifest = [&](auto visit) {
      for (uint32_t peer : rings_.peers()) {
        const Hop& hop = rings_.hosts().hops[peer];
        visit(peers_[peer].outbound, hop.forwards_for_us(peer) ? forwarded : direct);
        visit(peers_[peer].inbound, hop.forwarder == rings_.rank() ? forwarded : direct);
      }
    };
    size_t words = 0;
    for_each_manifest(
        [&](Manifest&, const ManifestLayout& layout) { words += Manifest::words_for(layout); });
    manifest_memory_.resize(words);
    TokenWord* next = manifest_memory_.data();
    for_each_manifest([&](Manifest& manifest, const ManifestLayout& layout) {
      manifest = {layout, std::exchange(next, next + Manifest::words_for(layout))};
    });
  }

  Rings::Backlog& backlog(uint32_t peer) { return rings_.backlog(buffer_slot_, peer); }
  Duplex& ring(uint32_t rank) {
    return rings_.at(rank, rings_.layout().header(buffer_slot_).index);
  }
  int64_t units(const Manifest& manifest) const {
    return layout_.units(manifest.bytes().size() / sizeof(int32_t));
  }

  // Returns null while we are still padding out the header of an abandoned start.
  void* next_unit(int32_t* header, const Manifest& manifest, int64_t left) const {
    const int64_t word = (units(manifest) - left) * kUnitWords, words = layout_.words();
    if (word < 0) return nullptr;
    if (word < words) return header + word;
    return &manifest.bytes()[(word - words) * sizeof(int32_t)];
  }

  bool send_to(uint32_t peer) {
    int32_t* ours = of(rings_.rank());
    ours[HeaderLayout::kSlotsSent] = static_cast<int32_t>(slots_sent(peer));
    ours[HeaderLayout::kSlotsHeld] = static_cast<int32_t>(slots_held(peer));
    for (uint32_t lane = 0; lane < layout_.lanes; ++lane) {
      ours[HeaderLayout::kRecords + lane] = records(peer, lane);
      ours[layout_.origins() + lane] =
          static_cast<int32_t>(rings_.head_start(buffer_slot_, peer, lane).origin.count);
    }
    RingWriter& out = ring(peer).out;
    int64_t& left = backlog(peer).out;
    const int64_t before = left;
    for (std::byte* unit; left > 0 && (unit = out.reserve(kUnit)); --left) {
      const void* words = next_unit(ours, peers_[peer].outbound, left);
      if (words) std::memcpy(unit, words, kUnit);
      out.commit(kUnit, true);
    }
    out.flush();
    return left != before;
  }

  bool receive_from(uint32_t peer) {
    RingReader& in = ring(peer).in;
    int64_t& left = backlog(peer).in;
    const int64_t before = left;
    for (const std::byte* unit; left > 0 && (unit = in.peek(kUnit)); --left) {
      void* words = next_unit(of(peer), peers_[peer].inbound, left);
      if (words) std::memcpy(words, unit, kUnit);
      in.release(kUnit, left > 1);
      // The signature is checked at once, because a rank that disagrees may have a shorter header.
      if (words == of(peer) + kSignatureWords - kUnitWords) check_signature(peer);
    }
    return left != before;
  }

  // Moves each inbound lane to this call's first record. Returns false while the records of an
  // abandoned start are still landing.
  bool accept(uint32_t peer) {
    if (!routings_match(slots_sent(peer), slots_held(peer), of(peer)[HeaderLayout::kSlotsSent],
                        of(peer)[HeaderLayout::kSlotsHeld])) {
      throw failures::different_routings(rings_.rank(), peer);
    }
    if (!manifest_from(peer).is_valid(rings_.hosts().local_peers.size())) {
      throw failures::bad_header(peer);
    }
    bool ready = true;
    for (uint32_t lane = 0; lane < layout_.lanes; ++lane) {
      ready &= rings_.lane(peer, buffer_slot_, lane).in.skip_to(of(peer)[layout_.origins() + lane]);
    }
    return ready;
  }

  void check_signature(uint32_t peer) {
    if (std::memcmp(of(rings_.rank()), of(peer), sizeof(Signature)) == 0) return;
    Signature ours, theirs;
    std::memcpy(static_cast<void*>(&ours), of(rings_.rank()), sizeof(ours));
    std::memcpy(static_cast<void*>(&theirs), of(peer), sizeof(theirs));
    throw failures::disagreement(rings_.rank(), ours, peer, theirs);
  }

  Rings& rings_;
  const uint32_t buffer_slot_;
  const HeaderLayout layout_;
  std::vector<int32_t> own_memory_;
  std::span<int32_t> headers_;
  std::vector<int32_t> records_;
  std::vector<TokenWord> manifest_memory_;
  std::vector<Peer> peers_;
  std::vector<uint32_t> unsent_, awaited_;
};

}  // namespace uccl_ep::cpu
