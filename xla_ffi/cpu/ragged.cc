// The ragged all-to-all on a CPU. A receiver drains every lane even while its own sending is
// blocked, so bounded rings cannot deadlock it.
#include <algorithm>
#include <cstring>

#include "xla_ffi/cpu/exchange.h"

namespace uccl_ep::cpu {
namespace {

class Ragged final : public Exchange {
 public:
  Ragged(const CallContext& context, const Operation& operation)
      : Exchange(context, operation, 0),
        data_(std::get<RaggedData>(operation.data)),
        on_fault_(context.on_fault),
        own_from_(data_.sent_to(rank_)),
        own_to_(data_.received_from(rank_)),
        own_bytes_(data_.has_fault() ? 0 : std::min(own_from_.bytes(), own_to_.bytes())) {
    // Each rank begins with the next one, so that not all of them write to the same peer at once.
    for (uint32_t distance = 1; distance < ranks_; ++distance) {
      const uint32_t peer = (rank_ + distance) % ranks_;
      const Slices sent = data_.sent_to(peer), received = data_.received_from(peer);
      agree_on(peer, sent.rows(), received.rows());
      add_streams(outbound_, peer, sent);
      add_streams(inbound_, peer, received);
    }
  }

 private:
  // This is what one lane has yet to carry, in bytes of its peer's stream.
  struct Stream {
    uint32_t peer, lane;
    Slices slices;
    uint64_t at, end;

    uint64_t next_batch() const { return std::min<uint64_t>(end - at, kBatchBytes); }

    // Calls `copy(array, offset, bytes)` for each run in the next `bytes`, and passes them.
    void pass(uint64_t bytes, auto copy) {
      const uint64_t first = at, last = std::min(at + bytes, slices.bytes());
      while (at < last) {
        const Slices::Run run = slices.run_at(at);
        const uint64_t count = std::min(run.bytes, last - at);
        if (run.data) copy(run.data, at - first, count);
        at += count;
      }
      at = first + bytes;
    }
  };

  void add_streams(std::vector<Stream>& streams, uint32_t peer, const Slices& slices) const {
    for (uint32_t lane = 0; lane < header_layout_.lanes; ++lane) {
      const auto [first, units] = slices.share_of(lane, header_layout_.lanes);
      if (units > 0)
        streams.push_back({peer, lane, slices, first * kUnit, (first + units) * kUnit});
    }
  }

  bool send() override {
    bool progress = false;
    for (Stream& stream : outbound_) {
      RingWriter& ring = direct_lane(stream.peer, stream.lane).out;
      const std::span<std::byte> room = ring.reserve_up_to(stream.next_batch());
      if (room.empty()) continue;
      stream.pass(room.size(), [&](const std::byte* rows, uint64_t offset, uint64_t bytes) {
        std::memcpy(&room[offset], rows, bytes);
      });
      ring.commit(room.size());
      if (is_done(stream)) ring.flush();
      progress = true;
    }
    std::erase_if(outbound_, is_done);
    return progress;
  }

  bool receive() override {
    bool progress = copy_own_rows();
    for (Stream& stream : inbound_) {
      RingReader& ring = direct_lane(stream.peer, stream.lane).in;
      const std::span<const std::byte> landed = ring.peek_up_to(stream.next_batch());
      if (landed.empty()) continue;
      stream.pass(landed.size(), [&](std::byte* rows, uint64_t offset, uint64_t bytes) {
        if (!data_.has_fault()) std::memcpy(rows, &landed[offset], bytes);
      });
      ring.release(landed.size());
      progress = true;
    }
    std::erase_if(inbound_, is_done);
    return progress;
  }

  bool copy_own_rows() {
    const uint64_t first = own_copied_, last = std::min(first + kBatchBytes, own_bytes_);
    while (own_copied_ < last) {
      const Slices::Run from = own_from_.run_at(own_copied_), to = own_to_.run_at(own_copied_);
      const uint64_t bytes = std::min({from.bytes, to.bytes, last - own_copied_});
      if (from.data && to.data) std::memcpy(to.data, from.data, bytes);
      own_copied_ += bytes;
    }
    return first < last;
  }

  static bool is_done(const Stream& stream) { return stream.at == stream.end; }

  bool local_work_done() const override {
    return outbound_.empty() && inbound_.empty() && own_copied_ == own_bytes_;
  }

  void add_awaited(std::set<uint32_t>& peers) const override {
    for (const Stream& stream : outbound_) peers.insert(stream.peer);
    for (const Stream& stream : inbound_) peers.insert(stream.peer);
  }

  void finish() override {
    if (!data_.has_fault()) return;
    on_fault_(RoutingFault::from_fields(data_.fault));
    std::fill_n(data_.out, data_.out_bytes(), kNanByte);
  }

  const RaggedData data_;
  const std::function<void(const RoutingFault&)> on_fault_;
  const Slices own_from_, own_to_;
  const uint64_t own_bytes_;
  uint64_t own_copied_ = 0;
  std::vector<Stream> outbound_, inbound_;  // Finished streams are removed.
};

}  // namespace

std::unique_ptr<Exchange> make_ragged(const CallContext& context, const Operation& operation) {
  return std::make_unique<Ragged>(context, operation);
}

}  // namespace uccl_ep::cpu
