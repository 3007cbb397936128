// Agreement on the order of calls.
//
// XLA:CPU starts the independent calls of a program in a different order on each rank. So ranks
// post their calls to rank 0, which grants a call once all have posted it. Everyone then runs the
// calls one at a time in the order of the grants, as a GPU stream would. A call that is alone needs
// none of this, and runs at once.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "xla_ffi/cpu/rings.h"
#include "xla_ffi/site.h"

namespace uccl_ep {

// A post on its way to the leader, or as a grant the last post of its call.
struct Post {
  Site site;
  uint64_t calls_finished = 0;
  uint32_t rank = 0;
  std::array<char, 12> verb{};  // These two are for messages. They are padded with zeros.
  std::array<char, Site::kSourceChars> source{};

  static Post of(const Site& site, uint64_t calls_finished, std::string_view description,
                 std::string_view source);
  std::string describe() const;
};
static_assert(sizeof(Post) == 2 * kUnit);

class Sequencer {
 public:
  static constexpr uint32_t kLeader = 0;

  explicit Sequencer(cpu::Rings& rings);

  // This rank is ready to run a call.
  void post(Post post);

  // This rank has long been in a call that is alone. Its peers may be waiting for another's grant.
  void report_stall(Post post);

  // Moves messages, and returns whether there were any.
  bool poll();

  bool has_unsent() const;

  // The next call to run, if every rank has posted one.
  std::optional<Post> take_grant();

  // On the leader: the call that has waited longest for some rank to post it.
  struct Unready {
    Post first;
    Deadline since;
    std::vector<uint32_t> missing;
  };
  std::optional<Unready> longest_unready() const;

 private:
  struct Tally {
    Deadline since;
    Post first;
    std::vector<bool> posted;
    uint32_t count = 0;
  };

  void tell_leader(Post post);
  void lead(const Post& post);
  void tally(const Post& post);

  cpu::Rings& rings_;
  std::vector<uint32_t> partners_;        // The leader, or for the leader everyone else.
  std::vector<std::deque<Post>> unsent_;  // For each rank.
  std::map<Site, Tally> tallies_;
  std::optional<Post> stall_;  // The latest that was reported.
  std::deque<Post> grants_;
};

}  // namespace uccl_ep
