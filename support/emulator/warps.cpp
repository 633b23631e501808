// Shuffles, votes, barriers and fences, both as CUDA's functions and as PTX's instructions.
#include "support/emulator/instruction.h"

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the names are CUDA's
#define CALLER (static_cast<char*>(__builtin_return_address(0)) - 1)

namespace flash::emulated {
namespace {

// Lanes may meet at two different shuffles, if those are of the same kind and have the same mask.
const struct {
  char shuffle[4], vote, elect, syncwarp;
} kinds = {};

// The lane to read from, or -1 if that is out of range. `limits` is shfl's operand c: bits 8 to 12
// mark the bits of a lane's number that name its group, and bits 0 to 4 are the bound within it.
int source_lane(Shuffle kind, int operand, int limits) {
  const int lane = this_lane(), group_bits = limits >> 8 & 31, b = operand & 31;
  const int bound = (lane & group_bits) | (limits & 31 & ~group_bits);
  if (kind == Shuffle::up) return lane - b >= bound ? lane - b : -1;
  const int source = kind == Shuffle::down        ? lane + b
                     : kind == Shuffle::butterfly ? lane ^ b
                                                  : (lane & group_bits) | (b & ~group_bits);
  return source <= bound ? source : -1;
}

uint64_t exchange(uint64_t given, int source, const Meeting& meeting) {
  struct Exchange {
    int source;
    uint64_t given, taken;
  } mine = {source < 0 ? this_lane() : source, given, ~uint64_t{0}};
  meet(mine, meeting, [](std::span<Exchange*> lanes) {
    if (sm->settings.counts) ++sm->settings.counts->shuffles;
    for (Exchange* lane : lanes) {
      if (lane && lanes[lane->source]) lane->taken = lanes[lane->source]->given;
    }
  });
  return mine.taken;
}

unsigned ballot(bool vote, const Meeting& meeting) {
  unsigned votes = vote ? this_lane_bit() : 0;
  meet(votes, meeting, [&](std::span<unsigned*> lanes) {
    for (const unsigned* lane : lanes) votes |= lane ? *lane : 0;
    for (unsigned* lane : lanes) {
      if (lane) *lane = votes;
    }
  });
  return votes;
}

void shfl(Step& s) {
  const Shuffle kind = s.has("up")     ? Shuffle::up
                       : s.has("down") ? Shuffle::down
                       : s.has("bfly") ? Shuffle::butterfly
                                       : Shuffle::index;
  const int source = source_lane(kind, int(s.word(2)), int(s.word(3)));
  s.at(0) = exchange(s.word(1), source, {&kinds.shuffle[int(kind)], s.word(4), s.site, s.code});
  if (s.size(0) > 1) s.at(0, 1) = source >= 0;
}

void elect(Step& s) {
  const int first = std::countr_zero(ballot(true, {&kinds.elect, s.word(1), s.site, s.code}));
  s.at(0) = first;
  s.at(0, 1) = first == this_lane();
}

// Unlike __syncthreads, these may stand at different places for different warps.
void named_barrier(Step& s) {
  Meeting meeting = s.aligned();
  if (s.operands() == 1) meeting.site = {"a bar.sync", 0};
  arrive_at_barrier(meeting, s.word(0), s.operands() > 1 ? s.word(1) : 0, !s.has("arrive"));
}

void proxy_fence(Step& s) {
  if (s.has("async") && !s.has("global")) sm->ordering.proxy_fence(/*for_shared=*/true);
  if (s.has("async") && !s.has("shared")) sm->ordering.proxy_fence(/*for_shared=*/false);
}

void fence(Step& s) {
  s.has("mbarrier_init") ? sm->ordering.proxy_fence(/*for_shared=*/true) : __threadfence();
}

// Warps start with equal shares of the registers, and can take only what others have given up.
void set_registers(Step& s) {
  const int wanted = int(s.word(0));
  s.require(wanted >= 24 && wanted <= 256 && wanted % 8 == 0,
            "The count must be a multiple of 8, from 24 to 256.");
  meet(s, s.aligned(), [&](auto /*lanes*/) {
    const auto excess = [&] {
      int sum = wanted - sm->first_registers;
      for (const Warp& warp : sm->warps) {
        if (&warp != sm->warp && warp.registers != 0) sum += warp.registers - sm->first_registers;
      }
      return sum;
    };
    while (s.has("inc") && excess() > 0) wait_for("registers that other warps must give up");
    sm->warp->registers = wanted;
    wake_all();
  });
}

constexpr Opcode warp_table[] = {
    {"shfl.sync", "up down bfly idx b32 ", shfl},
    {"elect.sync", "", elect},
    {"bar.warp.sync", "",
     [](Step& s) { synchronize_warp({&kinds.syncwarp, s.word(0), s.site, s.code}); }},
    {"bar", "cta sync arrive ", named_barrier},
    {"barrier", "cta sync arrive aligned ", named_barrier},
    {"fence.proxy", "async shared* global tensormap* release acquire cta gpu sys ", proxy_fence},
    {"fence", "sc acq_rel acquire release mbarrier_init cta cluster gpu sys ", fence},
    {"membar", "cta gl sys ", fence},
    {"nanosleep", "u32 ", [](Step& s) { __nanosleep(0, s.site); }},
    {"setmaxnreg", "inc dec sync aligned u32 ", set_registers},
};

}  // namespace

constexpr std::span<const Opcode> warp_opcodes = warp_table;

uint64_t shuffle(Shuffle kind, unsigned mask, uint64_t bits, int operand, int width, Site site) {
  const int limits = (lanes_per_warp - width) << 8 | (kind == Shuffle::up ? 0 : 31);
  const int source = source_lane(kind, operand, limits);
  return exchange(bits, source, {&kinds.shuffle[int(kind)], mask, site, CALLER});
}

unsigned __ballot_sync(unsigned mask, bool vote, Site site) {
  return ballot(vote, {&kinds.vote, mask, site, CALLER});
}

void __syncwarp(unsigned mask, Site site) {
  if (!is_left_out(site)) synchronize_warp({&kinds.syncwarp, mask, site, CALLER});
}

// Its kind is its line, so that the lanes of a warp cannot meet at two different ones.
void __syncthreads(Site site) {
  const void* line = reinterpret_cast<void*>(intptr_t{site.line});
  if (!is_left_out(site)) arrive_at_barrier({line, whole_warp, site, CALLER}, 0, 0, true);
}

int __syncthreads_count(bool vote, Site site) {
  int& votes = sm->votes[sm->barriers[0].generation];
  votes += vote;
  arrive_at_barrier({&kinds.vote, whole_warp, site, CALLER}, 0, 0, true);
  return votes;
}

void __nanosleep(unsigned /*nanoseconds*/, Site site) {
  this_thread().meeting = {nullptr, 0, site, CALLER};
  wait_for("a flag in memory");
}

// After this, the thread's atomics both release and acquire.
void __threadfence() { this_thread().has_fenced = true; }

void order_through(const void* flag, bool releases, bool acquires) {
  if (releases) sm->ordering.release(sm->flags[flag], this_lane_bit());
  if (acquires && sm->flags.contains(flag)) sm->ordering.acquire(sm->flags[flag], this_lane_bit());
}

}  // namespace flash::emulated
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
