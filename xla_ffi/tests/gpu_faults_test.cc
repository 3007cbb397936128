// Tests what the GPU kernels do when a peer, a proxy or their input fails them.
#include <algorithm>
#include <cstring>

#include "xla_ffi/tests/gpu_support.h"

namespace uccl_ep::testing {
namespace {

World::Options pair_with(Duration timeout, uint64_t records = 1,
                         Route::Path path = Route::kInProcess, uint32_t ranks = 2) {
  auto options = on_executors(layout_for({small_problem(ranks)}, ranks, 1, path, records), path);
  options.group.endpoint.timeout = timeout;
  return options;
}

std::string failure_of(World& world, uint32_t rank) {
  return world.group(rank).failure().value_or("");
}

TEST(GpuFaults, APeerThatNeverComesIsNamedAndTheResultsAreNan) {
  World world(pair_with(200ms, 1, Route::kInProcess, 3));
  Workloads work(small_problem(3), world);
  const Operation dispatch = work[1].dispatch();
  EXPECT_EQ(world.submit(1, dispatch).get(), "");
  const std::string failure = failure_of(world, 1);
  EXPECT_TRUE(
      says(failure, "timed out after 0.2 s waiting for rank 0, rank 2 in a call at site 0"));
  EXPECT_TRUE(says(failure, "waiting for headers in wait(), watchdog.h"));
  auto contents = work[1].contents();
  for (const char* name : {"rows", "row weights", "ids", "expert index"}) {
    EXPECT_TRUE(all_are(contents[name], kNanByte)) << name;
  }
  EXPECT_TRUE(all_are(contents["group sizes"], std::byte{0}));
  EXPECT_EQ(contents["status"][0], std::byte{kGroupEnded});

  EXPECT_EQ(world.submit(1, work[1].combine()).get(), "");
  EXPECT_TRUE(all_are(work[1].contents()["y"], kNanByte));
  EXPECT_EQ(failure_of(world, 1), failure);
}

TEST(GpuFaults, OnceTheGroupHasFailedEvenACallThatNeedsNoPeerGivesNan) {
  World world(pair_with(1h, 1, Route::kInProcess, 1));
  Workloads work(small_problem(1), world);
  world.group(0).fail("in another slice");
  world.submit(0, work[0].dispatch()).wait();
  EXPECT_TRUE(all_are(work[0].contents()["rows"], kNanByte));
}

TEST(GpuFaults, AThreadOfThisProcessThatNeverLaunchesIsNamed) {
  World world(pair_with(200ms));
  Workloads work(small_problem(2), world);
  world.group(0).launch(0, {.operation = work[0].dispatch()}, world.rank(0).stream(), false);
  EXPECT_TRUE(says(failure_of(world, 0), "after 0.2 s waiting for rank 1 to launch call 0"));
  world.device(0)->wait_for_all();
  EXPECT_TRUE(all_are(work[0].contents()["rows"], kNanByte));
}

TEST(GpuFaults, APeerThatStopsHalfwayIsNamed) {
  for (Workload::Step step : {&Workload::scatter, &Workload::combine}) {
    auto options = pair_with(300ms);
    options.group.layout = layout_for({small_problem(2)}, 2, 1, Route::kInProcess, 32);
    World world(options);
    Workloads work(small_problem(2, 100), world);
    world.run(work.operations(&Workload::dispatch));
    world.run_in_turns(work.operations(step, Stage::kStart));
    run_alone(world.rank(0), work[0].staged(step, Stage::kFinish));
    EXPECT_TRUE(says(failure_of(world, 0), "waiting for rank 1 in a call"));
    EXPECT_TRUE(says(failure_of(world, 0), "waiting for records or room"));
    EXPECT_TRUE(
        all_are(work[0].contents()[step == &Workload::scatter ? "rows again" : "y"], kNanByte));
  }
}

// The rank's FIFO is given to no proxy.
std::string failure_without_a_proxy(uint32_t fifo_slots, Stage stage) {
  const Problem problem = small_problem(2);
  const BufferLayout layout = layout_for({problem}, 2, 4, Route::kNetwork, 32);
  const Endpoints endpoints =
      connected_endpoints({.shape = {2, layout.channels(), layout.data_bytes()}}, Route::kNetwork);
  const auto rank = gpu::Rank::make(gpu::simt::make_device({}, 0),
                                    {.layout = layout, .fifo_slots = fifo_slots, .timeout = 200ms});
  gpu::Pins pins;
  rank->start(*endpoints[0], {}, pins);
  Workload work(problem, layout, 0, &rank->device());
  run_alone(*rank, work.staged(&Workload::dispatch, stage));
  EXPECT_EQ(all_are(work.contents()["rows"], kNanByte), stage == Stage::kWhole);
  return rank->failure().value_or("");
}

TEST(GpuFaults, ADeadProxyIsNamed) {
  EXPECT_TRUE(says(failure_without_a_proxy(2, Stage::kStart),
                   "0.2 s waiting for the proxy of rank 0 in a call"));
  EXPECT_TRUE(says(failure_without_a_proxy(64, Stage::kWhole),
                   "waiting for rank 1 or the proxy of rank 0 in"));
}

TEST(GpuFaults, APeerThatLeavesEndsTheKernelLongBeforeItsDeadline) {
  for (Route::Path path : {Route::kSharedMemory, Route::kNetwork}) {
    World world(pair_with(1h, 1, path));
    Workloads work(small_problem(2), world);
    auto waiting = world.submit(0, work[0].dispatch());
    world.group(1).close(kTimeout);
    ASSERT_EQ(waiting.wait_for(kTimeout), std::future_status::ready);
    EXPECT_TRUE(says(failure_of(world, 0), "rank 1 closed its group or exited after 0 calls"));
  }
}

TEST(GpuFaults, ClosingEndsAKernelThatWaits) {
  World world(pair_with(1h));
  Workloads work(small_problem(2), world);
  auto waiting = world.submit(0, work[0].dispatch());
  world.group(0).close(kTimeout);
  EXPECT_EQ(waiting.wait_for(0s), std::future_status::ready);
  EXPECT_EQ(world.group(0).failure(), std::nullopt);
}

TEST(GpuFaults, RanksThatDisagreeSeeBothSidesAndTellTheRest) {
  World world(pair_with(1h, 1, Route::kSharedMemory, 3));
  Workloads work(small_problem(3), world);
  auto first = world.submit(0, work[0].dispatch(), 3);
  world.submit(1, work[1].dispatch(), 4).wait();
  first.wait();
  ASSERT_TRUE(eventually([&] { return world.group(2).failure().has_value(); }));
  for (uint32_t rank = 0; rank < 3; ++rank) {
    EXPECT_EQ(
        failure_of(world, rank),
        "ranks disagree: call 0 of rank 0 is a call at site 3 of program, but call 0 of rank 1 "
        "is a call at site 4 of program");
  }
}

TEST(GpuFaults, ACallThatOverlapsAnotherIsRefused) {
  World world(pair_with(1h, 64, Route::kInProcess, 1));
  Workloads a(small_problem(1), world), b(small_problem(1), world);
  gpu::Rank& rank = world.rank(0);
  rank.launch(rank.prepare(a[0].dispatch(), "the first").front(), rank.stream());
  run_alone(rank, b[0].dispatch());
  EXPECT_TRUE(says(failure_of(world, 0), "ran two calls of one group at once, in a call"));
  EXPECT_TRUE(all_are(b[0].contents()["rows"], kNanByte));
}

TEST(GpuFaults, AnotherRanksPartOfAProgramIsRefused) {
  World world(pair_with(1h));
  Workloads work(small_problem(2), world);
  Operation dispatch = work[0].dispatch();
  const int32_t position = 1;
  dispatch.position = &position;
  world.submit(0, dispatch).wait();
  EXPECT_TRUE(says(failure_of(world, 0), "the device of rank 0 runs rank 1's part"));
}

TEST(GpuFaults, RoutingFaultsAreThoseOfTheCpuKernels) {
  Problem problem = small_problem(3, 40);
  problem.drop = false;
  problem.shape.capacity = 20;
  World cpus({.group = {.layout = layout_for({problem}, 3, 1, Route::kInProcess, 8)}});
  World gpus(pair_with(kTimeout, 8, Route::kInProcess, 3));
  for (RoutingStatus status : {kOverflow, kBadExpertId, kOverflow}) {
    std::vector<std::tuple<int, int, int64_t, int, int>> faults;
    for (World* world : {&cpus, &gpus}) {
      Workloads work(problem, *world);
      if (status == kBadExpertId) {
        work[2].overwrite("requested ids", 3, -7);
        work[1].overwrite("requested ids", 100, 6);
        work[1].overwrite("requested ids", 71, INT32_MIN);
      }
      world->run(work.operations(&Workload::dispatch));
      const RoutingFault fault = world->group(0).take_fault().value();
      faults.emplace_back(fault.status, fault.rank, fault.found, fault.limit, fault.token);
      EXPECT_FALSE(world->group(0).take_fault());
    }
    EXPECT_EQ(std::get<0>(faults[1]), status);
    EXPECT_EQ(faults[1], faults[0]);
  }
}

// Under AddressSanitizer, these two also show that no access is out of bounds.
#if !defined(__SANITIZE_THREAD__)

int32_t damaging_word(std::mt19937& random) {
  constexpr int32_t kExtremes[] = {INT32_MIN, INT32_MAX, -2, 1 << 30, 100'000};
  return random() % 2 ? kExtremes[random() % 5] : static_cast<int32_t>(random() % 80) - 1;
}

TEST(GpuFaults, AnyChangeToAPlanIsRefusedBeforeAPeerUsesIt) {
  const Problem problem = small_problem(2);
  constexpr const char* kArrays[] = {"ids", "arrivals", "source starts", "expert index", "layout"};
  for (uint32_t seed = 0; seed < 120; ++seed) {
    std::mt19937 random(seed);
    World world(pair_with(kTimeout, 2));
    Workloads work(problem, world);
    world.run(work.operations(&Workload::dispatch));
    const char* name = kArrays[seed % 5];
    const std::vector<std::byte> before = work[0].contents()[name];
    work[0].overwrite(name, random() % (before.size() / 4), damaging_word(random));
    const bool changed = work[0].contents()[name] != before;
    const Workload::Step step = Workload::kSteps[1 + seed % 4];
    const std::string error = thrown_by([&] { world.run(work.operations(step)); });
    EXPECT_EQ(error.find("Routing") != error.npos, changed) << seed << ": " << error;
    if (step != &Workload::combine) continue;
    EXPECT_EQ(all_are(work[1].contents()["y"], kNanByte), changed) << seed;
  }
}

TEST(GpuFaults, GarbageFromAPeerEndsInAnErrorOrInGarbageRows) {
  const Problem problem = small_problem(2);
  int refused = 0;
  for (uint32_t seed = 0; seed < 150; ++seed) {
    std::mt19937 random(seed);
    World world(pair_with(100ms, 64));
    Workloads work(problem, world);
    const bool planned = seed % 3 == 0;
    if (planned) world.run(work.operations(&Workload::dispatch));
    const Workload::Step step = Workload::kSteps[planned ? 1 + seed % 4 : 0];
    world.run_in_turns(work.operations(step, Stage::kStart));

    // This damages the words before a record's vectors, or those after a header's signature.
    const Operation finish = work[0].staged(step, Stage::kFinish);
    const gpu::Call call = world.rank(0).prepare(finish, "").front().call;
    const RingPlace place = seed % 2 ? call.layout.lane(planned, 0) : call.layout.header(planned);
    const size_t offset = seed % 2 ? random() % 6 * call.record.bytes + random() % 8 * 4
                                   : sizeof(Signature) + random() % 18 * 4;
    const int32_t word = damaging_word(random);
    std::memcpy(world.rank(0).links()[1].inbound + place.offset + offset, &word, 4);

    run_alone(world.rank(0), finish);
    const std::string failure = failure_of(world, 0);
    EXPECT_TRUE(failure.empty() || says(failure, "rank 1")) << seed << ": " << failure;
    refused += !failure.empty();
  }
  EXPECT_GT(refused, 50);
}

#endif

}  // namespace
}  // namespace uccl_ep::testing
