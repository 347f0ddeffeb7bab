#include "ptx/bits.cuh"
#include "attention/lane_sums.cuh"
#include "attention/sequence.cuh"

// ---- Splits that follow the key lengths of a rectangular batch. All keys make `shares` even shares, and a
// sequence has a portion for each share that it fills, or else one. Each warp works that out for itself,
// which is quicker than a launch that lists them.
//
// Slots number the portions: first come all but each sequence's first, and then those. Slots that are not
// needed come last, but in a batch so large that most warps must not read all of its lengths: there they come
// between.

struct Portion {
  int batch, index, count;  // a slot that is not needed has a count of 0
  int slots_before;         // that earlier sequences take

  static DEV Portion in_slot(const Params& p, int slot) {
    const bool is_compact = p.shares > 0 && p.batches <= 1024;
    if (!is_compact && slot >= p.shares && keys_of(p, slot - p.shares) < p.fewest_split_keys)
      return {slot - p.shares, 0, 1};

    const float shares_a_key = p.shares / all_keys(p);
    const int first_of = slot - (is_compact ? further_portions(p, shares_a_key) : p.shares);
    if (first_of >= p.batches) return {};
    int taken = 0;
#pragma unroll 1
    for (int first = 0; first < p.batches; first += 32) {
      const int batch = first + lane_index(), further = count_for(p, keys_of(p, batch), shares_a_key) - 1;
      const int before = taken + running_sum(further) - further;
      const u32 owners =
          ballot(first_of >= 0 ? batch == first_of : slot >= before && slot < before + further);
      if (owners) {
        const int lane = lowest_bit(owners);
        const int own_before = shuffle(before, lane);
        return {first + lane, first_of >= 0 ? 0 : 1 + slot - own_before, 1 + shuffle(further, lane),
                own_before};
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
  // Starting on a sequence takes about as long as so many keys. Set by judgement.
  static constexpr int START_KEYS = 128;

  static DEV int keys_of(const Params& p, int batch) {
    return batch < p.batches ? min(Sequence::at(p, batch).keys, p.keys_in_reach) : 0;
  }

  static DEV float all_keys(const Params& p) {
    i64 own = 0;
#pragma unroll 4
    for (int batch = lane_index(); batch < p.batches; batch += 32) own += START_KEYS + keys_of(p, batch);
    float sum = own;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) sum += shuffle_xor(sum, distance);
    return sum;
  }

  static DEV int further_portions(const Params& p, float shares_a_key) {
    int own = 0;
    for (int batch = lane_index(); batch < p.batches; batch += 32)
      own += count_for(p, keys_of(p, batch), shares_a_key) - 1;
    return sum_over_lanes(own);
  }

  static DEV int count_for(const Params& p, int keys, float shares_a_key) {
    if (keys < p.fewest_split_keys) return 1;
    return clamp(int(fmaf(START_KEYS + keys, shares_a_key, 0.4f)), 1, keys / p.portion_keys);
  }
};
