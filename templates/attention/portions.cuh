#include "ptx/bits.cuh"
#include "ptx/overlap.cuh"
#include "attention/lane_sums.cuh"
#include "attention/sequence.cuh"

// ---- Splits that follow the key lengths of a rectangular batch. All keys make `shares` even shares, and a
// sequence has a portion for each share that it fills, or else one. Each warp works that out for itself, which
// is quicker than a launch that lists them.
//
// Slots number the portions: first come `shares` slots for all but each sequence's first, and then those.

struct Portion {
  int batch, index, count;  // a slot that is not needed has a count of 0
  int slots_before;         // that earlier sequences take

  static DEV Portion in_slot(const Params& p, int slot) {
    const int first_of = slot - p.shares;
    if (p.shares > 0 && 32 * lane_index() < p.batches) prefetch_to_l1(p.key_lengths + 128 * lane_index());
    if (first_of >= 0 && keys_of(p, first_of) < p.fewest_split_keys) return {first_of, 0, 1};

    const float shares_a_key = p.shares / all_keys(p);
    int taken = 0;
#pragma unroll 1
    for (int first = 0; first < p.batches; first += 32) {
      const int batch = first + lane_index(), further = count_for(p, keys_of(p, batch), shares_a_key) - 1;
      const int before = taken + running_sum(further) - further;
      const u32 owners = ballot(first_of >= 0 ? batch == first_of : slot >= before && slot < before + further);
      if (owners) {
        const int lane = lowest_bit(owners);
        const int own_before = shuffle(before, lane);
        return {first + lane, first_of >= 0 ? 0 : 1 + slot - own_before, 1 + shuffle(further, lane), own_before};
      }
      taken = shuffle(before + further, 31);
    }
    return {};
  }

  // Where a row's partial results start. A split sequence has at most twice as many portions as further ones.
  DEV i64 first_part(const Params& p, int head, int query) const {
    return 2ll * slots_before * int(p.heads) * p.len_q + i64(head * p.len_q + query) * count;
  }

 private:
  static DEV int keys_of(const Params& p, int batch) {
    return batch < p.batches ? min(Sequence::at(p, batch).keys, p.keys_in_reach) : 0;
  }

  static DEV float all_keys(const Params& p) {
    i64 own = 0;
#pragma unroll 4
    for (int batch = lane_index(); batch < p.batches; batch += 32) own += keys_of(p, batch);
    float sum = own;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) sum += shuffle_xor(sum, distance);
    return fmaxf(sum, 1.f);
  }

  static DEV int count_for(const Params& p, int keys, float shares_a_key) {
    if (keys < p.fewest_split_keys) return 1;
    return clamp(int(fmaf(keys, shares_a_key, 0.4f)), 1, keys / p.portion_keys);
  }
};
