// One suite for every transport, then what is particular to each.
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "proxy/shuffle_transport.h"
#include "proxy/tcp_transport.h"
#include "proxy/tests/support.h"

namespace uccl_ep {
namespace {

std::unique_ptr<Transport> tcp_to(uint32_t peer, Descriptor socket, std::span<std::byte> window) {
  std::vector<Descriptor> sockets(2);
  sockets[peer] = std::move(socket);
  return make_tcp_transport(window, std::move(sockets));
}

// Rank 0 sends to rank 1. The parameter says whether its writes are shuffled.
class TransportTest : public testing::TestWithParam<bool> {
 protected:
  TransportTest() : source_(8 << 20), target_(source_.size()) {
    std::mt19937 random(0);
    std::ranges::generate(source_, [&] { return std::byte(random()); });
    auto [a, b] = socket_pair();
    sender_ = tcp_to(1, std::move(a), source_);
    receiver_ = tcp_to(0, std::move(b), target_);
    if (GetParam()) sender_ = make_shuffle_transport(std::move(sender_), 1);
  }

  std::vector<std::byte> source_, target_;
  std::unique_ptr<Transport> sender_, receiver_;
};

TEST_P(TransportTest, EachWriteIsAnnouncedOnceAndOnlyWhenWhole) {
  std::vector<Write> writes;
  std::mt19937 random(1);
  for (uint64_t offset = 0; writes.size() < 1000; offset += writes.back().bytes) {
    const uint32_t bytes = writes.size() % 300 == 7 ? 1 << 20 : random() % 3 * (random() % 2000);
    writes.push_back({1, static_cast<uint32_t>(writes.size()), offset, offset, bytes});
  }
  std::vector<uint32_t> order;
  size_t posted = 0;
  ASSERT_TRUE(eventually([&] {
    while (posted < writes.size() && sender_->post(writes[posted])) ++posted;
    sender_->flush();
    Event events[5];
    for (const Event& event : std::span(events, receiver_->poll(events))) {
      const Write& write = writes.at(event.immediate);
      EXPECT_EQ(event.kind, Event::kLanded);
      EXPECT_TRUE(std::ranges::equal(std::span(source_).subspan(write.source, write.bytes),
                                     std::span(target_).subspan(write.target, write.bytes)));
      order.push_back(event.immediate);
    }
    return order.size() == writes.size();
  }));
  EXPECT_EQ(std::ranges::is_sorted(order), !GetParam());
  std::ranges::sort(order);
  EXPECT_EQ(std::ranges::adjacent_find(order), order.end());
}

TEST_P(TransportTest, ALostPeerIsReportedOnceAndItsWritesAreDiscarded) {
  receiver_.reset();
  Event events[4];
  ASSERT_TRUE(eventually([&] {
    sender_->post({.peer = 1, .bytes = 64});
    sender_->flush();
    return sender_->poll(events) == 1;
  }));
  EXPECT_EQ(events[0].kind, Event::kLost);
  EXPECT_EQ(events[0].peer, 1u);
  for (int i = 0; i < 2000; ++i) {
    ASSERT_TRUE(sender_->post({.peer = 1, .bytes = 64}));
    sender_->flush();
    ASSERT_EQ(sender_->poll(events), 0u);
  }
}

INSTANTIATE_TEST_SUITE_P(Tcp, TransportTest, testing::Bool());

TEST(Tcp, TakesAStreamCutAtEveryByte) {
  auto [ours, theirs] = socket_pair();
  std::vector<std::byte> window(8);
  const auto transport = tcp_to(1, std::move(ours), window);
  struct {
    TcpFrame first{0, 0, 11}, second{0, 8, 12};
    uint64_t payload = ~uint64_t{0};
    TcpFrame third{8, 0, 13};
  } stream;
  std::vector<std::pair<size_t, uint32_t>> seen;
  for (size_t i = 0; i < sizeof(stream); ++i) {
    ASSERT_EQ(send(theirs.get(), reinterpret_cast<char*>(&stream) + i, 1, 0), 1);
    Event events[2];
    if (transport->poll(events) == 1) seen.push_back({i + 1, events[0].immediate});
  }
  EXPECT_EQ(seen, (decltype(seen){{16, 11}, {40, 12}, {56, 13}}));
  EXPECT_EQ(window, std::vector(8, std::byte{0xff}));
}

TEST(Tcp, RefusesFramesOutsideTheWindow) {
  for (const TcpFrame& frame : {TcpFrame{65, 0}, TcpFrame{1, 64}, TcpFrame{~uint64_t{0}, 2}}) {
    auto [ours, theirs] = socket_pair();
    std::vector<std::byte> window(64);
    const auto transport = tcp_to(1, std::move(ours), window);
    const std::string payload(64, 'x');
    ASSERT_GT(send(theirs.get(), &frame, sizeof(frame), 0), 0);
    ASSERT_GT(send(theirs.get(), payload.data(), payload.size(), 0), 0);
    Event events[4];
    ASSERT_EQ(transport->poll(events), 1u);
    EXPECT_EQ(events[0].kind, Event::kViolated);
    EXPECT_EQ(transport->poll(events), 0u);
    EXPECT_EQ(window, std::vector<std::byte>(64));
  }
}

}  // namespace
}  // namespace uccl_ep
