// The ragged all-to-all on both kinds of kernel, against plain copies.
#include <array>
#include <deque>

#include "xla_ffi/gpu/arguments.h"
#include "xla_ffi/tests/gpu_support.h"

namespace uccl_ep::testing {
namespace {

// These are one rank's arrays. The executor's device memory is the host's.
struct RaggedArrays {
  std::vector<std::byte> in, out, expected, scratch;
  std::vector<int32_t> table;
  std::array<int32_t, RoutingFault::kFields> fault{};
  RaggedData data;

  int32_t& entry(bool outbound, bool end, uint32_t peer, uint32_t slice) {
    return table[((2 * !outbound + end) * data.ranks + peer) * data.slices + slice];
  }
  Operation operation() {
    return {.shape = {.top_k = 1, .experts = static_cast<int32_t>(data.ranks)},
            .data = data,
            .scratch = scratch};
  }
};

// Slices overlap at their senders, and have gaps between them at their receivers.
std::vector<RaggedArrays> draw_ragged(const BufferLayout& layout, uint32_t seed,
                                      uint64_t row_bytes) {
  std::mt19937 random(seed);
  const uint32_t ranks = layout.ranks, slices = 1 + seed % 3, longest = 9;
  const uint32_t in_rows = longest + 2, out_rows = ranks * slices * (longest + 1);
  std::vector<RaggedArrays> all(ranks);
  for (RaggedArrays& own : all) {
    own.in.resize(in_rows * row_bytes), own.out.resize(out_rows * row_bytes);
    for (auto* array : {&own.in, &own.out}) {
      std::ranges::generate(*array, [&] { return static_cast<std::byte>(random()); });
    }
    own.expected = own.out;
    own.scratch.resize(gpu::scratch_bytes(layout, {.top_k = 1}, gpu::Call::kRagged));
    own.table.resize(4 * ranks * slices);
    own.data = {own.in.data(), own.out.data(), row_bytes,        in_rows,         out_rows,
                ranks,         slices,         own.table.data(), own.fault.data()};
  }
  for (uint32_t to = 0; to < ranks; ++to) {
    uint32_t target = out_rows;
    for (uint32_t from = 0; from < ranks; ++from) {
      for (uint32_t slice = 0, end = 0; slice < slices; ++slice) {
        const uint32_t size = random() % 4 == 0 ? 0 : 1 + random() % longest;
        const uint32_t source = random() % (in_rows - size + 1);
        target -= size + random() % 2, end += size;
        all[from].entry(true, false, to, slice) = source;
        all[to].entry(false, false, from, slice) = target;
        all[from].entry(true, true, to, slice) = all[to].entry(false, true, from, slice) = end;
        std::copy_n(all[from].in.begin() + source * row_bytes, size * row_bytes,
                    all[to].expected.begin() + target * row_bytes);
      }
    }
  }
  return all;
}

void run_ragged(World& world, std::vector<RaggedArrays>& all) {
  std::vector<Operation> operations;
  for (RaggedArrays& own : all) operations.push_back(own.operation());
  world.run(operations);
}

enum RaggedKernels { kOnCpus, kOnWarpsOf32, kOnWarpsOf64, kOnBoth };

class RaggedAllToAll : public ::testing::TestWithParam<RaggedKernels> {
 protected:
  World make_world(uint32_t seed, uint32_t ranks, uint64_t lane_bytes) {
    const Route::Path path = seed % 2 ? Route::kNetwork : Route::kInProcess;
    layout_ = {.ranks = ranks, .lanes = 1 + seed / 2 % 2, .staged = path == Route::kNetwork};
    layout_.buffer_bytes = layout_.buffer_bytes_for(lane_bytes);
    World::Options options = on_executors(layout_, path,
                                          {.warp_size = GetParam() == kOnWarpsOf64 ? 64u : 32u,
                                           .block_warps = 2,
                                           .resident_blocks = 1 + seed % 3,
                                           .seed = seed});
    if (GetParam() == kOnCpus) options.devices.clear();
    if (GetParam() == kOnBoth) options.devices[0] = nullptr, options.peer_access = false;
    options.group.engine.sequenced = GetParam() == kOnCpus || GetParam() == kOnBoth;
    return World(options);
  }

  BufferLayout layout_;
};

TEST_P(RaggedAllToAll, CopiesEachSliceThroughRingsOfAnySizeBetweenOtherCalls) {
  constexpr uint64_t kLaneBytes[] = {64, 448, 4096, 1 << 17}, kRowBytes[] = {7, 36, 528, 4112};
  for (uint32_t seed = 0; seed < 4; ++seed) {
    const uint32_t ranks = 3 - seed / 3;
    World world = make_world(seed + GetParam(), ranks, kLaneBytes[seed]);
    for (const uint64_t row_bytes : {kRowBytes[seed], uint64_t{0}, kRowBytes[seed] + 4}) {
      auto all = draw_ragged(layout_, seed + row_bytes, row_bytes);
      run_ragged(world, all);
      for (const RaggedArrays& own : all) ASSERT_EQ(own.out, own.expected) << seed;
      if (seed == 2 && row_bytes == 0) compare_with_cpu(world, small_problem(ranks, 4));
    }
  }
}

TEST_P(RaggedAllToAll, SkipsTheRecordsOfAnAbandonedStart) {
  World world = make_world(1, 2, 1024);
  std::deque<Workload> workloads;
  std::vector<Operation> starts;
  for (uint32_t rank = 0; rank < 2; ++rank) {
    Workload& workload =
        workloads.emplace_back(small_problem(2), layout_, rank, world.device(rank));
    starts.push_back(workload.staged(&Workload::dispatch, Stage::kStart));
  }
  for (uint32_t slot = 0; slot < BufferLayout::kBufferSlots; ++slot) world.run(starts);
  for (uint32_t seed = 0; seed < 2; ++seed) {
    auto all = draw_ragged(layout_, seed, 200);
    run_ragged(world, all);
    for (const RaggedArrays& own : all) ASSERT_EQ(own.out, own.expected);
  }
}

TEST_P(RaggedAllToAll, ARankWithAFaultReportsItAndStillServesItsPeers) {
  World world = make_world(2, 2, 256);
  auto all = draw_ragged(layout_, 5, 48);
  all[1].fault = {4, 1, 2, 3, 9};
  run_ragged(world, all);
  EXPECT_EQ(all[0].out, all[0].expected);
  EXPECT_TRUE(all_are(all[1].out, std::byte{0xff}));
  EXPECT_EQ(world.group(1).take_fault().value().token, 9);
}

// AddressSanitizer would see a stray access.
TEST_P(RaggedAllToAll, ASliceOutsideItsArrayIsLeftOut) {
  World world = make_world(0, 2, 256);
  auto all = draw_ragged(layout_, 3, 48);
  const std::vector<std::byte> before = all[1].out;
  for (uint32_t peer = 0; peer < 2; ++peer) {
    all[0].entry(true, false, peer, 0) = all[0].data.in_rows;
    all[1].entry(false, false, peer, 0) = -1;
  }
  ASSERT_NE(before, all[1].expected);
  run_ragged(world, all);
  EXPECT_EQ(all[1].out, before);
}

TEST_P(RaggedAllToAll, RanksThatExpectOtherSizesStop) {
  World world = make_world(0, 2, 256);
  auto all = draw_ragged(layout_, 3, 48);
  ++all[1].entry(false, true, 0, 0);
  EXPECT_TRUE(thrown_by([&] { run_ragged(world, all); }).starts_with("ranks disagree"));
}

INSTANTIATE_TEST_SUITE_P(Kernels, RaggedAllToAll,
                         ::testing::Values(kOnCpus, kOnWarpsOf32, kOnWarpsOf64, kOnBoth));

}  // namespace
}  // namespace uccl_ep::testing
