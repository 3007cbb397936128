// The writer and the reader of a bounded ring between two ranks.
// Neither waits for the other, but publishing a count waits if the proxy's FIFO is full.
#pragma once

#include <cstddef>
#include <span>

#include "proxy/endpoint.h"
#include "xla_ffi/protocol/ring.h"

namespace uccl_ep::cpu {

// An end knows where its ring is, and how to hear from the other end and tell it.
struct RingEnd {
  Endpoint* endpoint;
  std::byte* data;  // A writer's is in the peer's buffer if that is mapped here, else in our own.
  uint32_t size;
  uint64_t first_count;
  const Counter* heard;
  Command route;
  Counter* told = nullptr;  // On a forward ring, tell() advances this in place of a channel's.

  void tell(uint32_t start, uint32_t length, uint32_t advance) const {
    const Command command{route.peer,           route.channel, route.source + start,
                          route.target + start, length,        advance};
    told ? endpoint->put(command, *told) : endpoint->put(command);
  }

  // Bytes and credit are published once there is this much, or before a wait.
  uint32_t chunk() const { return smaller(kChunkBytes / kUnit, size / 4); }
};

class RingWriter {
 public:
  explicit RingWriter(const RingEnd& end)
      : end_(end), mark_{end.first_count, 0}, published_(end.first_count) {}

  RingMark mark() const { return mark_; }
  uint32_t unpublished() const { return unpublished_; }

  // Returns where to write the next record, or null if there is no room yet.
  std::byte* reserve(uint64_t bytes) {
    const uint32_t first = mark_.stretch(end_.size, static_cast<uint32_t>(bytes / kUnit)).first;
    if (first != mark_.position) flush();  // One write cannot go round the end.
    const bool has_room = mark_.writable(end_.size, bytes / kUnit, end_.heard->read());
    return has_room ? end_.data + first * kUnit : nullptr;
  }

  // Returns as much room as there is side by side, up to `bytes`. It counts as one record.
  std::span<std::byte> reserve_up_to(uint64_t bytes) {
    const uint64_t room = smaller(bytes, mark_.writable(end_.size, 1, end_.heard->read()) * kUnit);
    return {room > 0 ? reserve(room) : nullptr, room};
  }

  // `more` says that the next record follows at once, and may share this one's write.
  void commit(uint64_t bytes, bool more = false) {
    mark_.pass(end_.size, bytes / kUnit, 1);
    unpublished_ += bytes / kUnit;
    if (!more && unpublished_ >= end_.chunk()) flush();
  }

  // Publishes a partial chunk. The caller must do so before it waits.
  void flush() {
    if (unpublished_ == 0) return;
    end_.tell(mark_.position - unpublished_, unpublished_, mark_.count - published_);
    unpublished_ = 0;
    published_ = mark_.count;
  }

 private:
  RingEnd end_;
  RingMark mark_;
  uint64_t published_;
  uint32_t unpublished_ = 0;
};

class RingReader {
 public:
  explicit RingReader(const RingEnd& end) : end_(end), mark_{end.first_count, 0} {}

  uint32_t withheld() const { return uncredited_; }

  // Returns the next record, or null if it has not arrived. It stays in place until release().
  const std::byte* peek(uint64_t bytes) {
    const uint32_t units = bytes / kUnit;
    if (mark_.readable(end_.size, units, end_.heard->read())) {
      return end_.data + mark_.stretch(end_.size, units).first * kUnit;
    }
    // Credit is held back to save messages. A GPU's schedule counts on that being less than a
    // chunk, and on the writer having room for the record that we await.
    const bool has_room = mark_.writable(end_.size, units, mark_.count - uncredited_);
    if (!has_room || uncredited_ >= end_.chunk()) flush();
    return nullptr;
  }

  // Returns as much as has arrived side by side, up to `bytes`. It counts as one record.
  std::span<const std::byte> peek_up_to(uint64_t bytes) {
    const uint64_t landed =
        smaller(bytes, mark_.readable(end_.size, 1, end_.heard->read()) * kUnit);
    if (landed == 0) flush();
    return {landed > 0 ? peek(landed) : nullptr, landed};
  }

  void release(uint64_t bytes, bool more = false) {
    uncredited_ += mark_.pass(end_.size, bytes / kUnit, 1);
    if (!more && uncredited_ >= end_.chunk()) flush();
  }

  // Skips everything before `origin` if all of that has landed, and returns whether it has.
  bool skip_to(uint32_t origin) {
    const uint32_t units = mark_.units_before(origin);
    if (units == 0) return true;
    if (end_.heard->read() - mark_.count < units) return false;
    mark_ = {mark_.count + units,
             static_cast<uint32_t>((uint64_t{mark_.position} + units) % end_.size)};
    uncredited_ += units;
    flush();
    return true;
  }

  // Returns all credit now.
  void flush() {
    if (uncredited_ > 0) end_.tell(0, 0, std::exchange(uncredited_, 0));
  }

 private:
  RingEnd end_;
  RingMark mark_;
  uint32_t uncredited_ = 0;
};

struct Duplex {
  RingWriter out;
  RingReader in;
};

}  // namespace uccl_ep::cpu
