// The two ends of a bounded ring between two ranks. Neither ever waits.
//
// Records are contiguous. One that does not fit before the end starts at the beginning: both ends
// know its size, so both skip the same gap. Counters are in units and are only ever subtracted, so
// they may wrap.
#pragma once

#include <cstddef>

#include "proxy/endpoint.h"
#include "xla_ffi/layout.h"

namespace uccl_ep::cpu {

// Bytes and credit are published in chunks of this size, or a quarter of the ring if that is less.
inline constexpr uint64_t kChunkBytes = 256 << 10;

class RingWriter {
 public:
  RingWriter(Endpoint& endpoint, const WindowLayout& layout, uint32_t peer, RingPlace place)
      : endpoint_(&endpoint),
        consumed_(&endpoint.counter(peer, place.consumed_channel())),
        peer_(peer),
        channel_(place.produced_channel()),
        source_((layout.outbound(endpoint.options().rank, peer) + place.offset) / kUnit),
        target_((layout.inbound(peer, endpoint.options().rank) + place.offset) / kUnit),
        size_(place.bytes / kUnit),
        produced_(endpoint.options().proxy.first_count),
        base_(endpoint.direct(peer) ? endpoint.direct(peer) + target_ * kUnit
                                    : endpoint.window()->data().data() + source_ * kUnit) {}

  // Where to write the next record, or null if there is no room yet.
  std::byte* reserve(uint64_t bytes) {
    const uint64_t units = bytes / kUnit;
    if (const uint64_t gap = size_ - position_; gap < units) {
      if (room() < gap) return nullptr;
      produced_ += gap;
      publish(gap);
      position_ = 0;
    }
    return room() < units ? nullptr : base_ + position_ * kUnit;
  }

  void commit(uint64_t bytes) {
    position_ += bytes / kUnit;
    produced_ += bytes / kUnit;
    unpublished_ += bytes / kUnit;
    if (unpublished_ >= smaller(kChunkBytes / kUnit, size_ / 4)) publish(0);
  }

  // Publishes a partial chunk. The caller must, before it waits.
  void flush() { publish(0); }

 private:
  uint64_t room() const { return size_ - (produced_ - consumed_->read()); }

  void publish(uint64_t gap) {
    if (unpublished_ + gap == 0) return;
    const uint64_t start = position_ - unpublished_;
    endpoint_->put({.peer = peer_,
                    .channel = channel_,
                    .source = static_cast<uint32_t>(source_ + start),
                    .target = static_cast<uint32_t>(target_ + start),
                    .length = static_cast<uint32_t>(unpublished_),
                    .advance = static_cast<uint32_t>(unpublished_ + gap)});
    unpublished_ = 0;
  }

  Endpoint* endpoint_;
  const Counter* consumed_;
  uint32_t peer_, channel_;
  uint64_t source_, target_, size_;
  uint64_t produced_, position_ = 0, unpublished_ = 0;
  std::byte* base_;  // In the peer's window if it is mapped here, else in our own for the proxy.
};

class RingReader {
 public:
  RingReader(Endpoint& endpoint, const WindowLayout& layout, uint32_t peer, RingPlace place)
      : endpoint_(&endpoint),
        produced_(&endpoint.counter(peer, place.produced_channel())),
        peer_(peer),
        channel_(place.consumed_channel()),
        size_(place.bytes / kUnit),
        consumed_(endpoint.options().proxy.first_count),
        base_(endpoint.window()->data().data() + layout.inbound(endpoint.options().rank, peer) +
              place.offset) {}

  // The next record, or null if it has not arrived. It stays in place until release().
  const std::byte* peek(uint64_t bytes) {
    const uint64_t units = bytes / kUnit;
    if (const uint64_t gap = size_ - position_; gap < units) {
      if (!arrived(gap)) return nullptr;
      release(gap * kUnit);
      position_ = 0;
    }
    return arrived(units) ? base_ + position_ * kUnit : nullptr;
  }

  void release(uint64_t bytes) {
    position_ += bytes / kUnit;
    consumed_ += bytes / kUnit;
    uncredited_ += bytes / kUnit;
    if (uncredited_ >= smaller(kChunkBytes / kUnit, size_ / 4)) flush();
  }

  // Returns all credit now.
  void flush() {
    if (uncredited_ == 0) return;
    endpoint_->put(
        {.peer = peer_, .channel = channel_, .advance = static_cast<uint32_t>(uncredited_)});
    uncredited_ = 0;
  }

 private:
  // Credit is held back to save messages, but never when the writer needs it for what we await.
  bool arrived(uint64_t units) {
    if (produced_->read() - consumed_ >= units) return true;
    if (uncredited_ + units > size_) flush();
    return false;
  }

  Endpoint* endpoint_;
  const Counter* produced_;
  uint32_t peer_, channel_;
  uint64_t size_;
  uint64_t consumed_, position_ = 0, uncredited_ = 0;
  const std::byte* base_;
};

// Both directions of one ring.
struct Duplex {
  RingWriter out;
  RingReader in;
};

// All of a rank's rings.
class Rings {
 public:
  Rings(Endpoint& endpoint, const WindowLayout& layout)
      : layout_(layout), rank_(endpoint.options().rank) {
    for (uint32_t peer = 0; peer < layout.ranks; ++peer) {
      if (peer == rank_) continue;
      peers_.push_back(peer);
      const auto add = [&](RingPlace place) {
        rings_.push_back({{endpoint, layout, peer, place}, {endpoint, layout, peer, place}});
      };
      add(layout.farewell());
      add(layout.control());
      for (uint32_t set = 0; set < WindowLayout::kSets; ++set) {
        add(layout.header(set));
        for (uint32_t lane = 0; lane < layout.lanes; ++lane) add(layout.lane(set, lane));
      }
    }
  }

  const WindowLayout& layout() const { return layout_; }
  uint32_t rank() const { return rank_; }
  const std::vector<uint32_t>& peers() const { return peers_; }  // Every rank but this one.

  Duplex& at(uint32_t peer, uint32_t ring) {
    return rings_[(peer - (peer > rank_)) * layout_.rings() + ring];
  }

 private:
  WindowLayout layout_;
  uint32_t rank_;
  std::vector<uint32_t> peers_;
  std::vector<Duplex> rings_;
};

}  // namespace uccl_ep::cpu
