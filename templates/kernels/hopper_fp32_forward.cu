#include "attention/dropout.cuh"
#include "attention/finish.cuh"
#include "attention/fp32_products.cuh"
#include "attention/schedule.cuh"
#include "attention/scores.cuh"
#include "attention/softmax.cuh"

// ==== Attention forward in fp32 on sm_90.
//
// Notation: S = Q K^T are the scores, P their weights, O += P V the output. A tile is BLOCK_Q queries; a
// block is BLOCK_K keys.
//
// Roles: a thread block takes one tile. Its first warpgroup, the loader, reads K and V and leaves their bf16
// parts in shared memory. Each further warpgroup, a consumer, does the same once for its own 64 rows of Q,
// and then computes those rows.
//
// Protocol: K and V each go through a Ring. Every warp works out the tile's blocks for itself.

using KRing = Ring<K_AT, SplitTile<BLOCK_K, HEAD_DIM>::BYTES, K_STAGES, K_BARRIERS_AT>;
using VRing = Ring<V_AT, SplitTile<BLOCK_K, HEAD_DIM_V>::BYTES, V_STAGES, V_BARRIERS_AT>;

DEV void load_blocks(const Params& p, const Job& job, const Walk& walk) {
  KRing k_ring;
  VRing v_ring;
#pragma unroll 1
  for (int index = 0; index < walk.count; ++index) {
    const int key = walk[index].start();
    load_block<HEAD_DIM>(k_ring, {p, job.sequence, KEYS, p.k, job.head / p.group_k, key}, [] {});
    load_block<HEAD_DIM_V>(v_ring, {p, job.sequence, KEYS, p.v, job.head / p.group_v, key}, [] {});
  }
}

DEV void attend(const Params& p, const Job& job, const Walk& walk, int warp) {
  const int group = warp / 4, group_row = job.row + 64 * group, first_row = job.row + 16 * warp;
  const auto queries =
      load_own_rows<HEAD_DIM>(Q_AT, group, {p, job.sequence, QUERIES, p.q, job.head, group_row});
  const Interval unmasked = keys_of_all(p, job.sequence, first_row, first_row + 15);
  const Interval wanted = columns_of_any(p, job.sequence, group_row, 64);
  const Dropout dropout(p, job.sequence, job.head);
  KRing k_ring;
  VRing v_ring;
  Softmax softmax;
  MaxScores max_scores;
  softmax.reset(), max_scores.reset();
  float o[floats_for(HEAD_DIM_V)] = {};
  const auto rows = [&] { return rows_from(p, job, not_hoisted(first_row)); };

#pragma unroll 1
  for (int index = 0; index < walk.count; ++index) {
    const Block block = {uniform(walk[index].word)};
    const int key = block.start();
    if (!touches(wanted, key)) {
      k_ring.skip(), v_ring.skip();
      continue;
    }
    TensorMask<SCORES, false> mask;
    mask.fetch(p, block.need(), rows(), key);
    float s[SCORES];
    set_scores(s, queries, k_ring);
    k_ring.release();

    const auto where = [&] { return Coordinates{rows(), key}; };
    const auto apply_mask = [&](float& gain) { mask.apply(p, block.need(), rows(), key, s, gain); };
    const auto is_edge = [&] { return !contains(unmasked, key, BLOCK_K); };
    float gain = transform_scores(p, s, p.gain, where, apply_mask, is_edge, [] {});
    max_scores.note(s, gain);
    float shrink[2];
    if (softmax.observe(s, gain, shrink)) scale_rows(o, shrink);
    u32 weights[SCORES];
    softmax.count(softmax.exponentiate(s, gain, dropout.draw<SCORES>(p, first_row, key), weights));

    add_values<HEAD_DIM_V, true>(o, weights, v_ring);
    v_ring.release();
  }

  max_scores.store(p, rows());
  float normaliser[2];
  finish_rows(p, rows(), softmax, true, normaliser);
  const Output<F32, OUT_ALIGNED> out = {p.out, job.sequence.queries(p), HEAD_DIM_V};
  out.store_fragment(rows(), 0, o, normaliser);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    hopper_fp32_forward(const __grid_constant__ Params p) {
  if (thread_index() == 0) {
    KRing::init(4 * CONSUMER_GROUPS, LOADING_WARPS);
    VRing::init(4 * CONSUMER_GROUPS, LOADING_WARPS);
  }
  sync_block();
  await_previous_kernel();
  if (PACKED && block_index() >= tile_count(p)) return;
  const Job job = job_at(p, block_index());
  const Walk walk(p, job, job.head, keys_of_tile(p, job));
  const int warp = uniform(thread_index() / 32);
  if (warp < LOADING_WARPS) {
    if constexpr (CONSUMER_GROUPS > 1) shrink_registers<LOADER_REGISTERS>();
    load_blocks(p, job, walk);
  } else {
    if constexpr (CONSUMER_GROUPS > 1) grow_registers<CONSUMER_REGISTERS>();
    attend(p, job, walk, warp - LOADING_WARPS);
  }
}
