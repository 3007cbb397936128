// Groups with their real threads. Each rank has a Group of its own, as in a process of its own.
#include "xla_ffi/group.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <latch>
#include <numeric>

#include "proxy/tests/support.h"
#include "xla_ffi/spare_threads.h"
#include "xla_ffi/tests/round_trip.h"

namespace uccl_ep {
namespace {

using cpu::RoundTrip;
using Operation = std::unique_ptr<cpu::Exchange> (RoundTrip::*)(const cpu::Turn&);

constexpr uint32_t kRanks = 3;
constexpr size_t kWidth = 20;

testing::AssertionResult says(const std::string& text, const std::string& part) {
  return testing::AssertionResult(text.find(part) != std::string::npos) << "got: " << text;
}

// kInProcess puts all ranks in one Group, which lets ThreadSanitizer follow the direct path.
class GroupTest : public testing::TestWithParam<Route::Path> {
 protected:
  void open(Duration timeout = kPatience) {
    const Route::Path path = GetParam();
    layout_ = {kRanks, 2, path == Route::kTcp};
    layout_.buffer_bytes = layout_.buffer_bytes_for(RoundTrip::record_bytes(kWidth));
    Group::Options options{.layout = layout_,
                           .endpoint = {.tcp_host = "127.0.0.1",
                                        .proxy_threads = 2,
                                        .proxy = {.fifo_slots = 4, .first_count = kNearWrap},
                                        .timeout = timeout,
                                        .shuffle_seed = 3}};
    const uint32_t each = path == Route::kInProcess ? kRanks : 1;
    for (uint32_t first = 0; first < kRanks; first += each) {
      options.positions.clear();
      for (uint32_t rank = first; rank < first + each; ++rank) options.positions[rank] = {};
      groups_.insert(groups_.end(), each, std::make_shared<Group>(options));
    }
    std::map<uint32_t, std::vector<Group::Link>> links;
    for (uint32_t rank = 0; rank < kRanks; ++rank) {
      for (uint32_t peer = 0; peer < kRanks; ++peer) {
        links[rank].push_back(
            {peer == rank ? Route::kInProcess : path, groups_[peer]->address(peer, path)});
      }
    }
    in_parallel(kRanks / each, [&](uint32_t rank) { groups_[rank]->connect(links, kPatience); });
  }

  // The result is the call's error.
  std::future<std::string> submit(uint32_t rank, RoundTrip& trip, Operation operation, int site = 0,
                                  std::string program = "program", std::string text = "a call") {
    program.resize(cpu::Site::kNameChars, '.');
    const auto promise = std::make_shared<std::promise<std::string>>();
    auto future = promise->get_future();
    groups_[rank]->submit(rank,
                          {cpu::Site::parse(concat(program, "0000000", site)), text,
                           [&trip, operation](const cpu::Turn& t) { return (trip.*operation)(t); },
                           [promise](const std::string& error) { promise->set_value(error); }});
    return future;
  }

  std::vector<RoundTrip>& trips(size_t count) {
    std::mt19937 random(0);
    while (trips_.size() < count) trips_.emplace_back(layout_, 25, kWidth, 225, random);
    return trips_;
  }

  WindowLayout layout_;
  std::vector<RoundTrip> trips_;
  std::vector<std::shared_ptr<Group>> groups_;  // By rank.
};

TEST_P(GroupTest, CallsPostedInAnyOrderMeetTheirPartners) {
  constexpr int kSites = 6;
  open();
  auto& all = trips(kRanks * kSites);
  in_parallel(kRanks, [&](uint32_t rank) {
    std::mt19937 random(rank);
    std::vector<int> sites(kSites);
    std::iota(sites.begin(), sites.end(), 0);
    for (int round = 0; round < 3; ++round) {
      for (Operation step : {&RoundTrip::dispatch, &RoundTrip::scatter, &RoundTrip::combine}) {
        std::ranges::shuffle(sites, random);
        std::vector<std::future<std::string>> results;
        for (int site : sites)
          results.push_back(submit(rank, all[rank * kSites + site], step, site));
        for (auto& result : results) ASSERT_EQ(result.get(), "");
      }
    }
    // Leaving at once must not cut short a peer that is still receiving.
    if (GetParam() != Route::kInProcess) groups_[rank]->close(kPatience);
  });
  for (const RoundTrip& trip : all) {
    trip.expect_scattered();
    EXPECT_EQ(trip.expect_combined(), 0);
  }
  for (const auto& group : groups_) EXPECT_EQ(group->failure(), std::nullopt);
}

TEST_P(GroupTest, ATimeoutNamesTheLateRankOnEveryRank) {
  open(100ms);
  auto& all = trips(kRanks);
  EXPECT_TRUE(says(submit(1, all[1], &RoundTrip::dispatch).get(),
                   "timed out after 0.1 s waiting for rank 0, rank 2 to reach site 0 of program"));
  for (uint32_t rank = 0; rank < kRanks; ++rank) {
    ASSERT_TRUE(eventually([&] { return groups_[rank]->failure().has_value(); }));
    EXPECT_TRUE(says(submit(rank, all[rank], &RoundTrip::dispatch).get(), "rank 0, rank 2"));
  }
}

TEST_P(GroupTest, ALeaderThatComesLateIsNotBlamedForARankThatNeverDoes) {
  if (GetParam() != Route::kSharedMemory) GTEST_SKIP() << "it takes seconds, and no path matters";
  open(4s);
  auto& all = trips(kRanks);
  auto early = submit(1, all[1], &RoundTrip::dispatch);
  std::this_thread::sleep_for(2500ms);
  auto late = submit(0, all[0], &RoundTrip::dispatch);
  EXPECT_TRUE(says(early.get(), "rank 2 to reach"));
  EXPECT_TRUE(says(late.get(), "rank 2 to reach"));
}

TEST_P(GroupTest, RanksWithDifferentShapesSeeBothSides) {
  open();
  auto& all = trips(kRanks);
  std::vector<std::future<std::string>> results;
  for (uint32_t rank = 0; rank < kRanks; ++rank) {
    results.push_back(
        submit(rank, all[rank], &RoundTrip::dispatch, 0, "program", rank == 2 ? "wide" : "narrow"));
  }
  for (auto& result : results) {
    EXPECT_TRUE(says(result.get(), "is narrow at site 0 of program, but call 0 of rank 2 is wide"));
  }
}

TEST_P(GroupTest, RanksInDifferentProgramsFailWithoutATimeout) {
  open(1h);
  auto& all = trips(kRanks);
  auto train = submit(1, all[1], &RoundTrip::dispatch, 0, "train");
  EXPECT_TRUE(says(submit(2, all[2], &RoundTrip::dispatch, 0, "test").get(), "site 0 of train"));
  EXPECT_TRUE(says(train.get(), "rank 2 is at site 0 of test"));
}

TEST_P(GroupTest, ClosingEndsTheCallsThatWaitHereAndElsewhere) {
  open(1h);
  auto& all = trips(kRanks);
  auto elsewhere = submit(1, all[1], &RoundTrip::dispatch);
  auto here = submit(2, all[2], &RoundTrip::dispatch);
  groups_[2]->close(kPatience);
  EXPECT_TRUE(says(here.get(), "closed"));
  EXPECT_TRUE(says(elsewhere.get(), GetParam() == Route::kInProcess ? "closed" : "rank 2 closed"));
  EXPECT_THROW(submit(2, all[2], &RoundTrip::dispatch), Error);
}

INSTANTIATE_TEST_SUITE_P(Paths, GroupTest,
                         testing::Values(Route::kInProcess, Route::kSharedMemory, Route::kTcp));

TEST(Site, ThePlaceholderIsRefused) {
  EXPECT_THROW(cpu::Site::parse(std::string(sizeof(cpu::Site), '?')), Error);
}

TEST(SpareThreads, TasksThatBlockNeverHoldOthersUp) {
  constexpr int kTasks = 8;
  for (int round = 0; round < 20; ++round) {
    const auto all_running = std::make_shared<std::latch>(kTasks);
    for (int i = 0; i < kTasks; ++i) run_on_spare_thread([=] { all_running->arrive_and_wait(); });
    ASSERT_TRUE(eventually([&] { return all_running->try_wait(); }));
  }
}

}  // namespace
}  // namespace uccl_ep
