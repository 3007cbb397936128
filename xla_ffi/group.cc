// A group's life, and the table of open groups.
#include "xla_ffi/group.h"

#include <future>

#include "xla_ffi/cpu/processor.h"
#include "xla_ffi/spare_threads.h"

namespace uccl_ep {

Group::Group(Options options) : options_(std::move(options)) {
  // What can fail on first use is used here, where that is a plain error.
  cpu::row_kernels();
  run_on_spare_thread([] {});
  Endpoint::Options endpoint = options_.endpoint;
  endpoint.shape = {layout().ranks, layout().channels(), layout().data_bytes()};
  for (const auto& [position, cores] : options_.positions) {
    endpoint.proxy.cores = cores;
    endpoint.rank = position % layout().ranks;
    members_[position].endpoint = std::make_unique<Endpoint>(endpoint);
  }
}

Group::~Group() { close(Duration::zero()); }

std::string Group::address(uint32_t position, Route::Path path) const {
  return members_.at(position).endpoint->address(path);
}

void Group::connect(const std::map<uint32_t, std::vector<Link>>& links, Duration patience) {
  const Deadline deadline = after(patience);
  std::vector<std::future<void>> attempts;
  for (auto& [position, member] : members_) {
    std::vector<Route> routes;
    uint32_t peer = position - position % layout().ranks;
    for (const auto& [path, address] : links.at(position)) {
      routes.push_back({path,
                        path == Route::kInProcess ? members_.at(peer).endpoint->window() : nullptr,
                        address});
      ++peer;
    }
    attempts.push_back(std::async(
        std::launch::async,
        [routes, deadline, &endpoint = *member.endpoint] { endpoint.connect(routes, deadline); }));
  }
  for (auto& attempt : attempts) attempt.get();

  const std::lock_guard lock(mutex_);  // An engine may fail before the next one has started.
  for (auto& [position, member] : members_) {
    const std::string slice =
        options_.slices > 1 ? concat("in slice ", position / layout().ranks, ": ") : "";
    member.engine = std::make_unique<cpu::Engine>(
        *member.endpoint, layout(), [this, slice](const std::string& error) {
          fail(error.starts_with("in slice ") ? error : slice + error);
        });
  }
}

void Group::close(Duration linger) {
  const std::lock_guard closing(lifecycle_);
  for (auto& [position, member] : members_) {
    if (member.engine) member.engine->close(linger);
  }
  for (auto& [position, member] : members_) {
    if (member.engine) member.engine->join();
  }
  auto totals = stats();
  const std::lock_guard lock(mutex_);
  final_stats_ = std::move(totals);
  members_.clear();
}

void Group::submit(uint32_t position, cpu::Call call) {
  const std::lock_guard lock(mutex_);
  if (members_.empty()) throw Error("the group was closed");
  const auto member = members_.find(position);
  if (member == members_.end()) {
    throw Error("rank ", position % layout().ranks,
                " runs in another process than the group expects: use the group's own mesh");
  }
  member->second.engine->submit(std::move(call));
}

void Group::fail(const std::string& error) {
  const std::lock_guard lock(mutex_);
  if (failure_) return;
  failure_ = error;
  for (auto& [position, member] : members_) {
    if (member.engine) member.engine->fail(error);
  }
}

std::optional<std::string> Group::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

void Group::report(const cpu::RoutingFault& fault) {
  const std::lock_guard lock(mutex_);
  if (!fault_) fault_ = fault;
}

std::optional<cpu::RoutingFault> Group::take_fault() {
  const std::lock_guard lock(mutex_);
  return std::exchange(fault_, std::nullopt);
}

std::map<std::string, uint64_t> Group::stats() const {
  const std::lock_guard lock(mutex_);
  if (!final_stats_.empty()) return final_stats_;
  uint64_t calls = 0, commands = 0, direct = 0, network = 0, held = 0;
  for (const auto& [position, member] : members_) {
    const Endpoint::Stats& sent = member.endpoint->stats();
    calls += member.engine ? member.engine->calls() : 0;
    commands += sent.commands;
    direct += sent.bytes_direct;
    network += sent.bytes_network;
    held += member.endpoint->window()->shape().bytes();
  }
  return {{"calls", calls},
          {"commands", commands},
          {"bytes_direct", direct},
          {"bytes_network", network},
          {"bytes_held", held}};
}

namespace {

struct OpenGroups {
  std::mutex mutex;
  std::map<std::string, std::shared_ptr<Group>, std::less<>> by_key;
};

// Never destroyed: XLA's threads may still call a handler while the process exits.
OpenGroups& open_groups() {
  static auto* groups = new OpenGroups;
  return *groups;
}

}  // namespace

void publish_group(const std::string& key, std::shared_ptr<Group> group) {
  const std::lock_guard lock(open_groups().mutex);
  open_groups().by_key[key] = std::move(group);
}

void withdraw_group(const std::string& key) {
  const std::lock_guard lock(open_groups().mutex);
  open_groups().by_key.erase(key);
}

std::shared_ptr<Group> find_group(std::string_view key) {
  const std::lock_guard lock(open_groups().mutex);
  const auto found = open_groups().by_key.find(key);
  if (found == open_groups().by_key.end()) {
    throw Error("this program needs the group ", key,
                ", which is closed or was made with connect=False");
  }
  return found->second;
}

}  // namespace uccl_ep
