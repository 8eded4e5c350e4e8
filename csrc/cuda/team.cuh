// Moves partials between the blocks of a team. Every thread of every member calls these together.
//
// In a cluster, each member puts its partials in an outbox in its shared memory, where the others
// read them. Any other team has a mailbox in global memory for each channel and member.
//
// A grid's mailboxes hold garbage when it starts, so each member first marks its own as empty, and
// the whole grid passes one barrier. After that a reader polls a mailbox until the mark is gone.
// The data is its own ready flag, so there are no further barriers, and no fences.
#pragma once

#include "cuda/exchange.cuh"

namespace bnext::cuda {

template <class Partial, class Real>
class Team {
  using Letter = Packed<Partial>;
  // Letters that a thread loads together. Those in double take twice the registers.
  static constexpr int at_once = sizeof(Real) == 4 ? parts_at_once : 2;
  // Each 8 bytes of a letter arrive on their own, and have not arrived while their upper word holds
  // this. Real data may hold it too, but only in a NaN, so `send` writes empty - 1 instead, which
  // is still a NaN both as a float and as the upper word of a double.
  static constexpr uint32_t empty = ~0u;

 public:
  BNEXT_DEVICE Team(const Problem& problem, const Launch& launch, uint32_t member)
      : problem_(problem), launch_(launch), plan_(launch.plan), role_(launch), member_(member) {}

  // In a grid, marks this member's mailboxes as empty for all its slabs and arrives at the grid's
  // barrier. Returns the token with which `collect` waits there.
  BNEXT_DEVICE uint32_t begin(uint32_t first_slab) const {
    if (plan_.schedule != Schedule::grid) return 0;
    const Tiling& tiling = plan_.tiling;
    if (role_.helper == 0 && role_.channel < tiling.slab_channels) {
      const uint64_t nothing[] = {~0ull, ~0ull};
      BNEXT_NO_UNROLL
      for (int64_t channel = int64_t(first_slab) * tiling.slab_channels + role_.channel;
           channel < problem_.shape.channels; channel += plan_.teams * tiling.slab_channels) {
        BNEXT_UNROLL
        for (Pack& pack : mailbox(channel, member_).packs) store_for_others(&pack, nothing);
        if (member_ != 0 || !plan_.relays) continue;
        BNEXT_UNROLL
        for (Pack& pack : mailbox(channel, launch_.exchange.parts).packs)
          store_for_others(&pack, nothing);
      }
    }
    return grid_arrive();
  }

  template <class Slab>
  BNEXT_DEVICE void publish(const Slab& slab, const Partial& own) const {
    if (!launch_.phases.publishes) return;
    if (plan_.schedule == Schedule::cluster) {
      if (role_.speaks(slab)) *outbox() = Letter::of(own);
      cluster_arrive<true>();
    } else if (role_.speaks(slab)) {
      send(mailbox(slab.first_channel + role_.channel, member_), own);
    }
  }

  // Gives each speaker its channel's total.
  template <class Slab>
  BNEXT_DEVICE Partial collect(const Slab& slab, bool first_round, uint32_t arrival) const {
    const int64_t channel = slab.first_channel + role_.channel;
    if (problem_.stage == Stage::apply) {
      return gather(slab, [&](int rank, bool exists, Partial& part) {
        if (exists)
          part = Column<Partial, Real>::read(problem_.partials, problem_.shape.channels, channel,
                                             rank);
        return true;
      });
    }
    if (plan_.schedule == Schedule::cluster) {
      cluster_wait();
      return gather(slab, [&](int member, bool exists, Partial& part) {
        const auto* const from =
            static_cast<const Letter*>(in_block(outbox(), exists ? member : 0));
        if (exists) part = Letter(*from).value();
        return true;
      });
    }
    if (plan_.schedule == Schedule::grid && first_round) grid_wait(arrival);
    if (plan_.relays) return relay(slab);
    return gather(slab, receiver(channel));
  }

  // The two halves of a barrier that keeps a block from overwriting its outbox, or ending, while
  // another member still reads from it. A thread arrives after it has computed with what it read,
  // so its loads are over and the arrival needs no fence.
  BNEXT_DEVICE void used_total() const {
    if (plan_.schedule == Schedule::cluster) cluster_arrive<false>();
  }
  BNEXT_DEVICE void end_round() const {
    if (plan_.schedule == Schedule::cluster) cluster_wait();
  }

 private:
  BNEXT_DEVICE Letter* outbox() const {
    return reinterpret_cast<Letter*>(shared_memory(plan_.memory.outbox)) + role_.channel;
  }

  BNEXT_DEVICE Letter& mailbox(int64_t channel, int member) const {
    return static_cast<Letter*>(
        launch_.exchange.mailboxes)[channel * (launch_.exchange.parts + 1) + member];
  }

  struct Halves {
    uint64_t of[2];
  };

  static BNEXT_DEVICE void send(Letter& mailbox, const Partial& partial) {
    Letter letter = Letter::of(partial);
    BNEXT_UNROLL
    for (int i = 0; i < int(sizeof letter / pack_bytes); ++i) {
      uint32_t (&words)[4] = letter.packs[i].words;
      words[1] -= words[1] == empty;
      words[3] -= words[3] == empty;
      store_for_others(&mailbox.packs[i], same_bits<Halves>(words).of);
    }
  }

  static BNEXT_DEVICE bool receive(const Letter* mailbox, bool exists, Partial& partial) {
    Letter letter;
    bool came = true;
    BNEXT_UNROLL
    for (int i = 0; i < int(sizeof letter / pack_bytes); ++i) {
      Halves halves{};
      if (exists) load_from_others(&mailbox->packs[i], halves.of);
      letter.packs[i] = same_bits<Pack>(halves);
      came &= (letter.packs[i].words[1] != empty) & (letter.packs[i].words[3] != empty);
    }
    partial = letter.value();
    return came;
  }

  BNEXT_DEVICE auto receiver(int64_t channel) const {
    return [row = &mailbox(channel, 0)](int member, bool exists, Partial& part) {
      return receive(row + member, exists, part);
    };
  }

  // A channel's collectors each merge some of its parts, and then merge among themselves.
  template <class Slab, class Get>
  BNEXT_DEVICE Partial gather(const Slab& slab, Get get) const {
    if (role_.helper >= warp_threads) return {};
    const bool works = role_.helper < launch_.merging.collectors && role_.channel < slab.channels;
    const Partial share = merge_strided<Partial, at_once>(role_.helper, launch_.merging.collectors,
                                                          works ? launch_.exchange.parts : 0, get);
    return merge_in_warp(share, launch_.merging.collectors);
  }

  // In a large team, every member reading every mailbox takes too long. Instead the channels are
  // dealt out to the team's warps. Each merges its channel's letters and sends the total to the
  // channel's last mailbox, which is then all that the speakers read.
  template <class Slab>
  BNEXT_DEVICE Partial relay(const Slab& slab) const {
    const int parts = launch_.exchange.parts, in_warp = role_.thread % warp_threads;
    BNEXT_NO_UNROLL
    for (int nth = role_.thread / warp_threads * parts + member_; nth < slab.channels;
         nth += plan_.threads / warp_threads * parts) {
      const Partial share = merge_strided<Partial, at_once>(in_warp, warp_threads, parts,
                                                            receiver(slab.first_channel + nth));
      const Partial total = merge_in_warp(share, warp_threads);
      if (in_warp == 0) send(mailbox(slab.first_channel + nth, parts), total);
    }
    Partial total{};
    if (role_.speaks(slab)) {
      while (!receive(&mailbox(slab.first_channel + role_.channel, parts), true, total))
        let_others_run();
    }
    return total;
  }

  const Problem& problem_;
  const Launch& launch_;
  const Plan& plan_;
  const Role role_;
  const int member_;
};

}  // namespace bnext::cuda
