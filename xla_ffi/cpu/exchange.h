// What every call on a CPU does: it exchanges headers, and moves counted records on lanes.
#pragma once

#include <functional>
#include <memory>
#include <set>
#include <span>
#include <string_view>
#include <vector>

#include "xla_ffi/cpu/forwarder.h"
#include "xla_ffi/cpu/plan.h"
#include "xla_ffi/cpu/tuned.h"
#include "xla_ffi/protocol/operation.h"

namespace uccl_ep::cpu {

// The engine gives a call these when it is that call's turn to run.
struct CallContext {
  Rings& rings;
  uint64_t call;                 // The group has made this many calls before.
  std::string_view description;  // This must be the same on every rank.
  std::function<void(const RoutingFault&)> on_fault;
  std::span<const TunedKernel> tuned;
};

// No method waits for a ring, so one thread can drive an exchange and still watch for failures.
// The only wait is for room in a proxy's FIFO, and Endpoint::push() gives that a deadline.
class Exchange {
 public:
  virtual ~Exchange() = default;

  // Sends the headers and as many records as fit. In Stage::kStart the call is then done, unless it
  // is a forwarded gather. See tokens_forwarded_by_start().
  void start();

  // Call this after start(), until done(). Returns false if it could do nothing for now.
  bool advance();
  bool done() const { return done_; }

  // Returns the peers that owe this rank a header, a record or room.
  std::vector<uint32_t> awaited() const;

 protected:
  // One send() or receive() moves about this much, so that the two alternate and share what they
  // pull into the cache.
  static constexpr size_t kBatchBytes = 256 << 10;

  // A dispatch passes `headers`, with room for each rank's.
  Exchange(const CallContext& context, const Operation& operation, size_t scalar_bytes,
           std::span<int32_t> headers = {});

  // Each returns whether it did anything. receive() runs only after all headers are in.
  virtual bool send() = 0;
  virtual bool receive() = 0;
  virtual bool local_work_done() const = 0;
  virtual void on_headers() {}
  virtual Forwarder::Merge merger() { return nullptr; }
  virtual void add_awaited(std::set<uint32_t>& /*peers*/) const {}
  virtual void finish() = 0;

  int32_t* header(uint32_t rank) { return headers_.of(rank); }
  const Manifest& manifest_from(uint32_t peer) const { return headers_.manifest_from(peer); }

  // Validates a plan, and has the headers check that the peers' plans match it.
  void follow(const Plan& plan);

  // A call with no plan and no records moves bytes on the lanes by itself. agree_on() has the
  // headers check that the peer expects what is sent, and sends what is expected.
  Duplex& direct_lane(uint32_t peer, uint32_t lane) {
    return rings_.lane(peer, buffer_slot_, lane);
  }
  void agree_on(uint32_t peer, uint32_t sent, uint32_t expected) {
    headers_.slots_sent(peer) = sent, headers_.slots_held(peer) = expected;
  }

  // route() counts the records of this rank's tokens, and will_return() counts one that a gather
  // sends back to a peer. Like follow(), they must come before start().
  void route(const int32_t* ids);
  void will_return(uint32_t peer, int32_t token);

  // Returns whether this call's start has sent `token` to `peer`, and if so counts that record.
  bool sent_by_start(uint32_t peer, int32_t token);

  // Returns room for that record, or null. In Stage::kStart a direct lane that was full stays so.
  std::byte* reserve(uint32_t peer, int32_t token);
  void commit(uint32_t peer, int32_t token);

  // These act on the lane of `token`. peek() returns its next record from `peer`, or null.
  bool expects(uint32_t peer, int32_t token) { return lane(peer, token).to_receive > 0; }
  const std::byte* peek(uint32_t peer, int32_t token);
  void release(uint32_t peer, int32_t token);

  static int32_t token_of(const std::byte* at) { return reinterpret_cast<const Label*>(at)->token; }
  [[noreturn]] void routings_differ(uint32_t peer) const {
    throw failures::different_routings(rank_, peer);
  }

  Rings& rings_;
  const uint32_t rank_, ranks_;
  const Shape shape_;
  const Hop* const hops_;  // This is null unless the call is forwarded.
  RecordLayout record_;
  const HeaderLayout header_layout_;
  const Stage stage_;

 private:
  struct Lane {
    RingWriter* out = nullptr;
    RingReader* in = nullptr;
    int32_t to_send = 0, to_receive = 0;
    uint32_t head_start = 0, sent = 0;
    bool to_forwarder = false;  // `out` is a forward ring.
    bool full = false;          // The last reserve() found no room.
  };

  Lane& lane(uint32_t peer, int32_t token) {
    return lanes_[peer * header_layout_.lanes + rings_.layout().lane_of(token)];
  }
  Headers::Options claim_buffer_slot(const CallContext&, const Operation&, std::span<int32_t>);
  void find_rings(uint32_t peer, uint32_t number);
  void begin_headers();
  void accept_headers();
  bool send_and_publish();
  void end_start();

  // A start of such a call waits for its peers, and forwards the first tokens.
  bool is_forwarded_gather() const { return gathers_ && hops_ != nullptr; }

  const bool gathers_;
  uint32_t buffer_slot_ = 0, stamp_ = 0;
  bool resumed_ = false;
  Headers headers_;
  std::vector<Lane> lanes_;
  std::optional<Forwarder> forwarder_;
  uint32_t first_forwarded_ = 0, end_forwarded_ = shape_.tokens;  // This stage forwards these.
  int64_t records_left_ = 0;                                      // This counts both directions.
  bool starting_ = true, placed_ = false, done_ = false;
};

// make_exchange() picks one of the others by the operation's kind.
std::unique_ptr<Exchange> make_exchange(const CallContext& context, const Operation& operation);
std::unique_ptr<Exchange> make_dispatch(const CallContext& context, const Operation& operation);
std::unique_ptr<Exchange> make_scatter(const CallContext& context, const Operation& operation);
std::unique_ptr<Exchange> make_gather(const CallContext& context, const Operation& operation);
std::unique_ptr<Exchange> make_ragged(const CallContext& context, const Operation& operation);

uint64_t dispatch_scratch_words(const BufferLayout& layout, uint64_t slots, uint32_t experts);

}  // namespace uccl_ep::cpu
