// The TCP transport. The kernel copies payloads straight between sockets and registered buffers.
#include "proxy/transport/tcp/tcp_transport.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <climits>
#include <set>

#include "proxy/os/error.h"

namespace uccl_ep {
namespace {

constexpr size_t kQueueDepth = 64;  // One sendmsg() sends up to this many writes to a peer.
constexpr int kReadyBatch = 64;
constexpr size_t kManyPackets = 16 << 10;  // This many bytes arrive in several packets.

bool would_block() { return errno == EAGAIN || errno == EINTR; }

// The sending half of a connection.
class Outbox {
 public:
  bool empty() const { return count_ == 0; }

  bool push(const TcpFrame& frame, std::byte* payload) {
    if (count_ == kQueueDepth) return false;
    queue_[(first_ + count_++) % kQueueDepth] = {frame, payload};
    return true;
  }

  // Sends as much as the socket accepts, and returns whether that was anything. If the connection
  // is broken the queue is dropped, and the Inbox reports the loss after the peer's last writes.
  bool send(int socket) {
    std::array<iovec, 2 * kQueueDepth> parts;
    size_t used = 0, skip = sent_;
    const auto add = [&](void* data, size_t bytes) {
      const size_t skipped = std::min(skip, bytes);
      skip -= skipped;
      if (skipped < bytes) parts[used++] = {static_cast<char*>(data) + skipped, bytes - skipped};
    };
    for (size_t i = 0; i < count_; ++i) {
      Entry& entry = queue_[(first_ + i) % kQueueDepth];
      add(&entry.frame, sizeof(TcpFrame));
      add(entry.payload, entry.frame.bytes);
    }
    const msghdr message{.msg_iov = parts.data(), .msg_iovlen = used};
    const ssize_t taken = sendmsg(socket, &message, MSG_NOSIGNAL);
    if (taken < 0) {
      if (would_block()) return false;
      shutdown(socket, SHUT_RDWR);
      count_ = sent_ = 0;
      return true;
    }
    for (sent_ += static_cast<size_t>(taken); count_ > 0; --count_) {
      const size_t whole = sizeof(TcpFrame) + queue_[first_].frame.bytes;
      if (sent_ < whole) break;
      sent_ -= whole;
      first_ = (first_ + 1) % kQueueDepth;
    }
    return true;
  }

 private:
  struct Entry {
    TcpFrame frame;
    std::byte* payload;
  };

  std::array<Entry, kQueueDepth> queue_;
  size_t first_ = 0, count_ = 0;
  size_t sent_ = 0;  // This many bytes of the first entry have been sent.
};

// The receiving half of a connection. Each read takes the rest of a payload and the next frame.
class Inbox {
 public:
  static constexpr size_t kMaxEventsPerRead = 2;

  size_t payload_left() const { return payload_.size(); }

  // Reads until the socket is empty or `events` is nearly full. Returns the number of events.
  size_t receive(int socket, uint32_t peer, std::span<std::byte> buffer, std::span<Event> events) {
    size_t count = 0;
    while (count + kMaxEventsPerRead <= events.size()) {
      iovec parts[] = {{payload_.data(), payload_.size()},
                       {reinterpret_cast<char*>(&next_) + received_, sizeof(next_) - received_}};
      const ssize_t result = readv(socket, parts, 2);
      if (result <= 0) {
        if (result < 0 && would_block()) break;
        events[count++] = {Event::kLost, peer};
        if (result < 0 && is_silence(errno)) events[count - 1].cause = kSilentHost;
        break;
      }
      const size_t of_payload = std::min(static_cast<size_t>(result), payload_.size());
      payload_ = payload_.subspan(of_payload);
      if (of_payload > 0 && payload_.empty()) events[count++] = {Event::kLanded, peer, immediate_};

      received_ += static_cast<size_t>(result) - of_payload;
      if (received_ < sizeof(next_)) break;  // A short read means that the socket is empty.
      received_ = 0;
      if (next_.target > buffer.size() || next_.bytes > buffer.size() - next_.target) {
        events[count++] = {
            .kind = Event::kLost, .peer = peer, .cause = "it wrote outside the registered buffer"};
        break;
      }
      payload_ = buffer.subspan(next_.target, next_.bytes);
      immediate_ = next_.immediate;
      if (payload_.empty()) events[count++] = {Event::kLanded, peer, immediate_};
    }
    return count;
  }

 private:
  std::span<std::byte> payload_;  // The rest of the current write goes here.
  uint32_t immediate_ = 0;
  TcpFrame next_{};
  size_t received_ = 0;  // This many bytes of `next_` have arrived.
};

class TcpTransport final : public Transport {
 public:
  TcpTransport(std::span<std::byte> buffer, std::vector<Descriptor> sockets,
               std::chrono::seconds silence)
      : buffer_(buffer),
        silence_(silence),
        connections_(sockets.size()),
        epoll_(checked(epoll_create1(EPOLL_CLOEXEC), "create an epoll set")) {
    sending_.reserve(sockets.size());
    for (uint32_t peer = 0; peer < sockets.size(); ++peer) {
      connections_[peer].socket = std::move(sockets[peer]);
      if (connections_[peer].socket) watch(EPOLL_CTL_ADD, peer, EPOLLIN);
    }
  }

  bool post(const Write& write) override {
    Connection& connection = connections_[write.peer];
    if (!connection.socket) return true;
    if (connection.outbox.empty()) sending_.push_back(write.peer);
    return connection.outbox.push({write.target, write.bytes, write.immediate},
                                  buffer_.data() + write.source);
  }

  bool flush() override {
    bool moved = false;
    std::erase_if(sending_, [&](uint32_t peer) {
      Connection& connection = connections_[peer];
      if (!connection.socket) return true;
      moved |= connection.outbox.send(connection.socket.get());
      const bool full = !connection.outbox.empty();
      if (std::exchange(connection.full, full) != full) {
        watch(EPOLL_CTL_MOD, peer, full ? EPOLLIN | EPOLLOUT : EPOLLIN);
      }
      return !full;
    });
    return moved;
  }

  size_t poll(std::span<Event> events) override {
    std::array<epoll_event, kReadyBatch> ready;
    const int ready_count = epoll_wait(epoll_.get(), ready.data(), kReadyBatch, 0);
    size_t count = 0;
    for (int i = 0; i < ready_count; ++i) {
      if (ready[i].events == EPOLLOUT) continue;
      const uint32_t peer = ready[i].data.u32;
      Connection& connection = connections_[peer];
      const size_t added =
          connection.inbox.receive(connection.socket.get(), peer, buffer_, events.subspan(count));
      count += added;
      if (connection.inbox.payload_left() >= kManyPackets) receiving_.insert(peer);
      if (added > 0 && events[count - 1].kind != Event::kLanded) {
        if (connection.silent) events[count - 1].cause = kSilentHost;
        watch(EPOLL_CTL_DEL, peer, 0);
        connection.socket = {};
      }
    }
    return count;
  }

  void wait(int wake_fd, Duration at_most) override {
    if (Clock::now() >= next_silence_check_) hang_up_on_silent_hosts();
    pollfd files[] = {{epoll_.get(), POLLIN, 0}, {wake_fd, POLLIN, 0}};
    // A write is of no use until it is whole, so its other packets need not wake this thread.
    std::erase_if(receiving_, [&](uint32_t peer) {
      const size_t left = connections_[peer].inbox.payload_left();
      return left < kManyPackets || !set_low_water_mark(peer, left);
    });
    ::poll(files, 2, milliseconds_until(after(at_most)));
    for (uint32_t peer : receiving_) set_low_water_mark(peer, 1);
  }

 private:
  struct Connection {
    Descriptor socket;
    Outbox outbox;
    Inbox inbox;
    bool full = false;  // The socket took less than it was offered, so wait() watches for room.
    bool silent = false;
  };

  // Shuts down the sockets to hosts that have stopped answering. Each Inbox then reports the loss.
  void hang_up_on_silent_hosts() {
    next_silence_check_ = after(std::chrono::milliseconds(500));
    for (Connection& connection : connections_) {
      if (!connection.socket || !has_fallen_silent(connection.socket, silence_)) continue;
      connection.silent = true;
      shutdown(connection.socket.get(), SHUT_RDWR);
    }
  }

  // The socket then counts as readable only once it holds `bytes`, is full, or has ended.
  bool set_low_water_mark(uint32_t peer, size_t bytes) {
    const Descriptor& socket = connections_[peer].socket;
    const int mark = static_cast<int>(std::min<size_t>(bytes, INT_MAX));
    return socket && setsockopt(socket.get(), SOL_SOCKET, SO_RCVLOWAT, &mark, sizeof(mark)) == 0;
  }

  void watch(int operation, uint32_t peer, uint32_t events) {
    epoll_event event{events, {.u32 = peer}};
    checked(epoll_ctl(epoll_.get(), operation, connections_[peer].socket.get(), &event),
            "watch the socket to rank ", peer);
  }

  std::span<std::byte> buffer_;
  const std::chrono::seconds silence_;
  Deadline next_silence_check_;
  std::vector<Connection> connections_;
  std::vector<uint32_t> sending_;  // These peers have writes in their outbox.
  std::set<uint32_t> receiving_;   // These peers may be in the middle of a long write.
  Descriptor epoll_;
};

}  // namespace

std::unique_ptr<Transport> make_tcp_transport(std::span<std::byte> buffer,
                                              std::vector<Descriptor> sockets,
                                              std::chrono::seconds silence) {
  return std::make_unique<TcpTransport>(buffer, std::move(sockets), silence);
}

}  // namespace uccl_ep
