// Sets a rank up on its GPU, launches its kernels and tears it down.
#include "xla_ffi/gpu/rank.h"

#include <algorithm>
#include <thread>

#include "proxy/os/thread.h"
#include "xla_ffi/gpu/deferred_frees.h"
#include "xla_ffi/gpu/launch_gate.h"
#include "xla_ffi/gpu/ring_tables.h"

namespace uccl_ep::gpu {
namespace {

using namespace std::chrono_literals;

// A kernel that waits for peers must leave room for others, such as NCCL's, that they may wait for.
// A short call soon gives its blocks back, so by default it may have two thirds of the GPU.
constexpr uint32_t kDefaultBlocks = 32;

// A waiting warp reads the abort word only this often, because that read crosses the bus.
constexpr auto kAbortPollInterval = 200us;

constexpr auto kHandoverTimeout = 30s;

uint32_t choose_blocks(const Device& device, const Rank::Options& options) {
  const uint32_t all = std::min(device.properties().resident_blocks, Schedule::kMaxWaitingBlocks);
  if (options.max_blocks > 0) return std::min(options.max_blocks, all);
  return options.layout.ranks == 1 ? all : std::min(kDefaultBlocks, all);
}

// Only the kernels know how much a ragged all-to-all moves, so its grids suit the most that it can.
std::vector<Rank::Launch> ragged_launches(Call call, uint32_t waiting, uint32_t resident) {
  constexpr uint64_t kBytesPerBlock = 16 << 10;
  const uint64_t blocks = call.ragged.data.out_bytes() / kBytesPerBlock + 1;
  const Rank::Launch exchange{Kernel::kRagged, waiting, call};
  call.phase = Phase::kLocal;
  return {exchange, {Kernel::kRagged, static_cast<uint32_t>(smaller(blocks, resident)), call}};
}

}  // namespace

std::shared_ptr<Rank> Rank::make(std::shared_ptr<Device> device, Options options) {
  return {new Rank(std::move(device), std::move(options)), [](Rank* rank) {
            try {
              std::thread(retire, rank).detach();
            } catch (const std::system_error&) {
              retire(rank);
            }
          }};
}

Rank::Rank(std::shared_ptr<Device> device, Options options)
    : device_(std::move(device)),
      options_(std::move(options)),
      rank_(options_.position % options_.layout.ranks),
      blocks_(choose_blocks(*device_, options_)),
      stream_(device_->make_stream()),
      side_stream_(device_->make_stream()),
      buffers_(*device_, options_.layout, rank_, options_.neighbours, options_.first_count,
               stream()),
      status_(device_->allocate_pinned(sizeof(Status))),
      released_(release_.get_future()) {
  for (uint32_t thread = 0; thread < options_.proxy_threads; ++thread) {
    fifos_.push_back(
        std::make_shared<Fifo>(options_.fifo_slots, options_.first_count,
                               device_->allocate_pinned(Fifo::bytes(options_.fifo_slots))));
  }
}

template <typename T>
T* Rank::upload(const std::vector<T>& values) {
  if (values.empty()) return nullptr;
  std::byte* memory = tables_.emplace_back(device_->allocate(values.size() * sizeof(T))).get();
  device_->copy(memory, values.data(), values.size() * sizeof(T), stream());
  device_->wait(stream());
  return reinterpret_cast<T*>(memory);
}

uint64_t Rank::in_ticks(Duration duration) const {
  const double seconds = std::chrono::duration<double>(duration).count();
  return static_cast<uint64_t>(seconds * device_->properties().ticks_per_second);
}

void Rank::start(const Endpoint& endpoint, const std::vector<uint32_t>& mutual, Pins& pins) {
  const BufferLayout& layout = options_.layout;
  const uint64_t first = options_.first_count;
  std::vector<Producers> producers;
  for (const auto& fifo : fifos_) producers.push_back({fifo->view(), first, first});
  const Hosts hosts(options_.host_of, layout.ranks, rank_);
  links_ = buffers_.link(endpoint, mutual, pins);
  const RingTables tables{
      .layout = layout,
      .hosts = hosts,
      .links = links_,
      .rank = rank_,
      .marks = upload(std::vector(mark_count(), RingMark{first, 0})),
      .forward_marks = upload(std::vector<RingMark>(layout.forward_rings() * 2))};
  const size_t regions = size_t{BufferLayout::kBufferSlots} * layout.ranks;
  const State initial{
      .setup = {.rank = rank_,
                .position = options_.position,
                .proxy_threads = options_.proxy_threads,
                .layout = layout,
                .timeout = in_ticks(options_.timeout),
                .abort_poll = in_ticks(kAbortPollInterval),
                .status = &status(),
                .peers = upload(std::vector<PeerTotals>(layout.ranks)),
                .producers = upload(producers),
                .rings = upload(tables.rings()),
                .header_rings = upload(tables.header_rings()),
                .marks = tables.marks,
                .hops = upload(hosts.hops),
                .members = upload(tables.members()),
                .backlogs = upload(std::vector<int64_t>(regions * 2)),
                .origins = upload(std::vector<uint32_t>(regions * layout.lanes)),
                .credits = upload(std::vector<Advance>(regions * (layout.lanes + 1)))}};
  peer_totals_ = initial.setup.peers;
  marks_ = tables.marks;
  copies_ = device_->allocate_pinned(layout.ranks * sizeof(PeerTotals) +
                                     mark_count() * sizeof(RingMark) + buffers_.counters().size());
  state_ = DeferredFrees::instance().inherit_state(options_.name, released_, kHandoverTimeout);
  captured_ = state_ != nullptr;
  if (!state_) state_ = device_->allocate(sizeof(State));
  device_->copy(state(), &initial, sizeof(State), stream());
  device_->wait(stream());
}

void Rank::retire(Rank* rank) {
  set_up_thread("ep-retire");
  std::promise<void> release = std::move(rank->release_);
  rank->abort("the group was closed");
  try {
    rank->quiesce();
    const auto pass = LaunchGate::block(rank->options_.timeout);
    rank->buffers_.release(after(rank->options_.timeout));
    delete rank;
  } catch (const std::exception&) {
    // Nothing says that its kernels have ended, so their memory is never freed.
  }
  release.set_value();
}

void Rank::quiesce() {
  device_->wait_for_tracked();
  device_->wait(side_stream_.get());
  device_->wait(stream());
  if (!captured_) return;
  device_->wait_for_all();  // A graph's replays leave no other trace on the host.
  const State closed{.fault = Fault{Fault::kAborted}.pack(), .reported = 1};
  device_->copy(state(), &closed, sizeof(State), stream());
  device_->wait(stream());
}

void Rank::allow_capture() {
  if (captured_.exchange(true)) return;
  DeferredFrees::instance().keep_state(options_.name, device_, state_, released_);
}

std::vector<Rank::Launch> Rank::prepare(const Operation& operation,
                                        std::string_view description) const {
  const Device::Properties& device = device_->properties();
  Call call = make_call(options_.layout, operation, description);
  call.state = state();
  if (call.kind == Call::kRagged) return ragged_launches(call, blocks_, device.resident_blocks);
  const uint32_t most_of_gpu =
      std::min(device.resident_blocks * 2 / 3, Schedule::kMaxWaitingBlocks);
  const uint32_t waiting =
      options_.max_blocks == 0 && is_short(call) ? std::max(most_of_gpu, blocks_) : blocks_;
  std::vector<Launch> launches;
  for (const Phase phase : {Phase::kExchange, Phase::kLocal}) {
    const uint32_t most = phase == Phase::kLocal ? device.resident_blocks : waiting;
    call.phase = phase;
    call.schedule =
        make_schedule(call, {most, device.block_threads / device.warp_size, device.warp_size});
    launches.push_back({call.kind == Call::kGather ? Kernel::kGather : Kernel::kScatter,
                        static_cast<uint32_t>(smaller(most, call.schedule.tickets())), call});
    if (call.is_last_launch()) break;
  }
  return launches;
}

void Rank::launch(const Launch& launch, void* stream) const {
  device_->launch(launch.kernel, launch.blocks, &launch.call, stream);
}

void Rank::launch(const Operation& operation, std::string_view description, void* stream,
                  std::string_view source) const {
  const std::vector<Launch> launches = prepare(operation, description);
  if (const std::lock_guard lock(mutex_); !source.empty())
    sources_[launches[0].call.signature.digest] = source;
  for (const Launch& next : launches) launch(next, stream);
  if (!captured_) device_->track(stream);
}

}  // namespace uccl_ep::gpu
