// The ranks of one group that live in this process, and the errors that await Python.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "xla_ffi/cpu/dispatch.h"
#include "xla_ffi/cpu/engine.h"

namespace uccl_ep {

// A position is slice * R + rank. Slices never talk to each other.
class Group : public std::enable_shared_from_this<Group> {
 public:
  struct Options {
    WindowLayout layout;
    uint32_t slices = 1;
    // The positions in this process, each with the cores for its threads. None if XLA moves the
    // data.
    std::map<uint32_t, std::vector<int>> positions;
    Endpoint::Options endpoint;  // Its rank, shape and cores are filled in for each position.
  };

  // How to reach one rank of the same slice.
  struct Link {
    Route::Path path;
    std::string address;
  };

  // Allocates the windows and starts to listen.
  explicit Group(Options options);
  ~Group();

  std::string address(uint32_t position, Route::Path path) const;

  // Collective. `links[position]` has one entry for each rank.
  void connect(const std::map<uint32_t, std::vector<Link>>& links, Duration patience);

  // The rest may be called from any thread, once connect() has returned.
  void close(Duration linger);

  const WindowLayout& layout() const { return options_.layout; }
  void submit(uint32_t position, cpu::Call call);

  // Ends the group in every slice of this process. The first error stands.
  void fail(const std::string& error);
  std::optional<std::string> failure() const;

  // Keeps the first fault until it is taken.
  void report(const cpu::RoutingFault& fault);
  std::optional<cpu::RoutingFault> take_fault();

  std::map<std::string, uint64_t> stats() const;

 private:
  struct Member {
    std::unique_ptr<Endpoint> endpoint;
    std::unique_ptr<cpu::Engine> engine;
  };

  Options options_;
  std::mutex lifecycle_;  // Held by close(), which engines must not wait for.
  std::map<std::string, uint64_t> final_stats_;

  mutable std::mutex mutex_;
  std::map<uint32_t, Member> members_;
  std::optional<std::string> failure_;
  std::optional<cpu::RoutingFault> fault_;
};

// Compiled programs name their group by a key that is the same in every run.
void publish_group(const std::string& key, std::shared_ptr<Group> group);
void withdraw_group(const std::string& key);
std::shared_ptr<Group> find_group(std::string_view key);  // Throws if it is not open.

}  // namespace uccl_ep
