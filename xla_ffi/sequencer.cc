// The sequencer's messages, and the leader's tallies.
#include "xla_ffi/sequencer.h"

#include <algorithm>
#include <cstring>

namespace uccl_ep {
namespace {

template <size_t kSize>
std::string_view text_of(const std::array<char, kSize>& padded) {
  return {padded.begin(), std::ranges::find(padded, '\0')};
}

Error disagreement(const Post& one, const Post& other) {
  if (other.rank < one.rank) return disagreement(other, one);
  return Error("ranks disagree: rank ", one.rank, " has come to ", one.describe(), ", but rank ",
               other.rank, " to ", other.describe());
}

}  // namespace

Post Post::of(const Site& site, uint64_t calls_finished, std::string_view description,
              std::string_view source) {
  Post post{site, calls_finished};
  description.substr(0, description.find('(')).copy(post.verb.data(), post.verb.size());
  source.copy(post.source.data(), post.source.size());
  return post;
}

std::string Post::describe() const {
  return with_source(concat(text_of(verb), " at ", site.describe()), text_of(source));
}

Sequencer::Sequencer(cpu::Rings& rings)
    : rings_(rings),
      partners_(rings.rank() == kLeader ? rings.peers() : std::vector{kLeader}),
      unsent_(rings.rank() == kLeader ? rings.layout().ranks : 1) {}

void Sequencer::post(Post post) {
  post.rank = rings_.rank();
  post.site.alone() ? grants_.push_back(post) : tell_leader(post);
}

void Sequencer::report_stall(Post post) {
  post.rank = rings_.rank();
  tell_leader(post);
}

void Sequencer::tell_leader(Post post) {
  rings_.rank() == kLeader ? lead(post) : unsent_[kLeader].push_back(post);
}

void Sequencer::lead(const Post& post) {
  if (!post.site.alone()) {
    tally(post);
  } else if (!stall_ || stall_->calls_finished < post.calls_finished) {
    stall_ = post;
  }
  // What a rank posts before it has finished a call that is alone is granted before that begins.
  for (const auto& [site, unready] : tallies_) {
    if (stall_ && unready.first.calls_finished <= stall_->calls_finished) {
      throw disagreement(unready.first, *stall_);
    }
  }
}

void Sequencer::tally(const Post& post) {
  // A device runs one program at a time, and none ends before all its calls were granted. So all
  // calls that wait here belong to one program, unless the ranks have parted ways.
  if (!tallies_.empty() && tallies_.begin()->first.program() != post.site.program()) {
    throw disagreement(tallies_.begin()->second.first, post);
  }
  const uint32_t ranks = rings_.layout().ranks;
  Tally& tally =
      tallies_.try_emplace(post.site, Tally{Clock::now(), post, std::vector<bool>(ranks)})
          .first->second;
  if (tally.posted[post.rank]) {
    throw Error("rank ", post.rank, " runs ", post.describe(), " twice at once");
  }
  tally.posted[post.rank] = true;
  if (++tally.count < ranks) return;
  tallies_.erase(post.site);
  grants_.push_back(post);
  for (uint32_t peer : partners_) unsent_[peer].push_back(post);
}

bool Sequencer::poll() {
  bool progress = false;
  const bool leads = rings_.rank() == kLeader;
  const uint32_t control = rings_.layout().control().index;
  for (uint32_t peer : partners_) {
    cpu::RingReader& in = rings_.at(peer, control).in;
    for (const std::byte* message; (message = in.peek(sizeof(Post))); progress = true) {
      Post post;
      std::memcpy(&post, message, sizeof(post));
      in.release(sizeof(post));
      if (leads ? post.rank != peer : post.rank >= rings_.layout().ranks) {
        throw Error("rank ", peer, " sent a bad message to the sequencer");
      }
      leads ? lead(post) : grants_.push_back(post);
    }
  }
  for (uint32_t peer : partners_) {
    cpu::RingWriter& out = rings_.at(peer, control).out;
    for (std::byte* message; !unsent_[peer].empty() && (message = out.reserve(sizeof(Post)));
         progress = true) {
      std::memcpy(message, &unsent_[peer].front(), sizeof(Post));
      out.commit(sizeof(Post));
      unsent_[peer].pop_front();
    }
    out.flush();
  }
  return progress;
}

bool Sequencer::has_unsent() const {
  return !std::ranges::all_of(unsent_, [](const auto& posts) { return posts.empty(); });
}

std::optional<Post> Sequencer::take_grant() {
  if (grants_.empty()) return std::nullopt;
  const Post grant = grants_.front();
  grants_.pop_front();
  return grant;
}

std::optional<Sequencer::Unready> Sequencer::longest_unready() const {
  if (tallies_.empty()) return std::nullopt;
  const Tally& tally = std::ranges::min_element(tallies_, {}, [](const auto& entry) {
                         return entry.second.since;
                       })->second;
  Unready unready{tally.first, tally.since, {}};
  for (uint32_t rank = 0; rank < tally.posted.size(); ++rank) {
    if (!tally.posted[rank]) unready.missing.push_back(rank);
  }
  return unready;
}

}  // namespace uccl_ep
