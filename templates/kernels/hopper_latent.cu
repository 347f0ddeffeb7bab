#include "attention/cache_producer.cuh"
#include "attention/dropout.cuh"
#include "attention/finish.cuh"
#include "attention/scores.cuh"
#include "attention/softmax.cuh"

// clang-format off
{% set products = [
  {"n": BLOCK_K, "a_in_registers": false, "transposed": false, "adds": false, "used": true},
  {"n": BLOCK_K, "a_in_registers": false, "transposed": false, "adds": true, "used": true},
  {"n": HEAD_DIM_V // 2, "a_in_registers": true, "transposed": true, "adds": true, "used": true},
] -%}
{% include "ptx/wgmma.cuh" %}
// clang-format on

// ==== Latent attention on a cache, on sm_90.
//
// Notation: a row of a Q slot is its latent part and then Q's; a row of a K slot is V's and then K's. So one
// product gives the scores S. P are their weights, and O += P V reads the same slot again. A tile is 64 rows, in
// which a group's heads alternate. Each SM runs one thread block, which takes job after job.
//
// Roles: the first warpgroup holds the producer. O is too wide for one consumer, so two have half of its columns
// each. The first, the scorer, also computes S and P, and hands P to its partner.
//
// Protocol: Q and the keys each go through a Ring. Each of the scorer's threads leaves a Handover for the
// partner's thread in its place. Named barrier GIVEN says that they are there, and TAKEN that they were read.

constexpr int HALF = HEAD_DIM_V / 2, DIM_STEPS = ceil_div(HEAD_DIM_V + HEAD_DIM, 16);
constexpr int GIVEN = 1, TAKEN = 2;

struct Handover {
    u32 weights[BLOCK_K / 4];
    float shrink[2];
    float normaliser[2];  // with a job's last block

    DEV void give() const {
      sync_named(TAKEN, 256);
#pragma unroll
      for (int i = 0; i < BLOCK_K / 4; i += 4)
        store_shared(address(i / 4), Words<4>{weights[i], weights[i + 1], weights[i + 2], weights[i + 3]});
      store_shared(address(BLOCK_K / 16), Floats<4>{shrink[0], shrink[1], normaliser[0], normaliser[1]});
      arrive_named(GIVEN, 256);
    }

    DEV void take() {
      sync_named(GIVEN, 256);
#pragma unroll
      for (int i = 0; i < BLOCK_K / 4; i += 4) {
        const auto four = load_shared<Words<4>>(address(i / 4));
#pragma unroll
        for (int j = 0; j < 4; ++j) weights[i + j] = four.word[j];
      }
      const auto factors = load_shared<Floats<4>>(address(BLOCK_K / 16));
#pragma unroll
      for (int half = 0; half < 2; ++half)
        shrink[half] = factors.x[half], normaliser[half] = factors.x[2 + half];
      arrive_named(TAKEN, 256);
    }

    static DEV u32 address(int four) {
      return shared_base() + HANDOVER_AT + 16 * (128 * four + thread_index() % 128);
    }
};

template <bool SCORES>
class Consumer {
   public:
    DEV Consumer(const Params& params, int warp) : p(params), warp_row(16 * warp) {}

    DEV void run() {
      if (!SCORES) arrive_named(TAKEN, 256);
      for (Task job = await_job(); job.exists(); job = await_job()) {
        begin_job(job);
        Block block;
#pragma unroll 1
        do {
          await_keys(k_ring);
          block = block_in(k_ring);
          if constexpr (SCORES) {
            weigh(job, block);
            handover.give();
          } else {
            handover.take();
          }
          add_values();
        } while (!block.is_last());
        store_share(p, job, rows_of(job), SCORES ? 0 : HALF, o, handover.normaliser);
      }
      // No barrier is left half complete.
      if (SCORES) sync_named(TAKEN, 256);
    }

   private:
    const Params& p;
    const int warp_row;
    QRing q_ring;
    KRing k_ring;

    float o[HALF / 2];
    Handover handover = {};
    Softmax softmax;
    MaxScores max_scores;
    Dropout dropout;
    Interval unmasked;  // the keys that all of this warp's rows see

    DEV Rows rows_of(const Job& job) const { return rows_from(p, job, not_hoisted(job.row + warp_row)); }

    DEV Task await_job() const {
      q_ring.await_full();
      fence_async_proxy();
      Task job = load_shared<Task>(task_address(q_ring));
      job.row = uniform(job.row), job.parts = uniform(job.parts),
      job.sequence.keys = uniform(job.sequence.keys);
      return job;
    }

    DEV void begin_job(const Job& job) {
      clear(o);
      if constexpr (!SCORES) return q_ring.release_after_loads();
      const int row = job.row + warp_row;
      unmasked = keys_of_all(p, job.sequence, query_of(p, row), query_of(p, row + 15));
      dropout = Dropout(p, job.sequence, job.head);
      softmax.reset();
      max_scores.reset();
    }

    DEV void compute_scores(float (&s)[BLOCK_K / 2]) const {
      // So many descriptors would not fit the registers.
      const Panels<BLOCK_Q> queries = {u32(not_hoisted(q_ring.data()))};
      const Panels<BLOCK_K> keys = {k_ring.data()};
      wgmma_begin();
      wgmma_set(s, queries.columns_operand(0), keys.columns_operand(0), Flag<false>{});
#pragma unroll
      for (int step = 1; step < DIM_STEPS; ++step)
        wgmma_add(s, queries.columns_operand(step), keys.columns_operand(step), Flag<false>{});
      wgmma_commit();
      wgmma_wait<0>();
      pin(s);
    }

    DEV void weigh(const Job& job, Block block) {
      float s[BLOCK_K / 2];
      compute_scores(s);
      if (block.is_last()) q_ring.release();

      const int key = block.start();
      const auto where = [&] { return Coordinates{rows_of(job), key}; };
      const auto is_edge = [&] { return !contains(unmasked, key, BLOCK_K); };
      float gain = block.has_bad_page() ? not_a_number() : p.gain;
      gain = transform_scores(p, s, gain, where, [](float&) {}, is_edge, [] {});
      max_scores.note(s, gain);
      handover.shrink[0] = handover.shrink[1] = 1.f;
      softmax.observe(s, gain, handover.shrink);
      const auto kept = dropout.draw<BLOCK_K / 2>(p, job.row + warp_row, key);
      softmax.count(softmax.exponentiate(s, gain, kept, handover.weights));
      if (!block.is_last()) return;
      finish_share(p, job, rows_of(job), softmax, handover.normaliser);
      if (MAX_SCORES) max_scores.store(p, rows_of(job));
    }

    DEV void add_values() {
      if (any_lane(handover.shrink[0] != 1.f || handover.shrink[1] != 1.f)) scale_rows(o, handover.shrink);
      const Panels<BLOCK_K> values = {Panels<BLOCK_K>{k_ring.data()}.panel(SCORES ? 0 : panels_for(HALF))};
      pin(o);
      pin(handover.weights);
      wgmma_begin();
#pragma unroll
      for (int step = 0; step < BLOCK_K / 16; ++step)
        wgmma_add(o, handover.weights + 4 * step, values.rows_operand(step), Flag<true>{});
      wgmma_commit();
      wgmma_wait<0>();
      pin(o);
      k_ring.release();
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_latent(const __grid_constant__ Params p) {
    if (thread_index() == 0) {
      prefetch_maps(p);
      QRing::init(8, Q_ARRIVALS);
      KRing::init(8, KEY_ARRIVALS);
      barrier_init_fence();
    }
    sync_block();
    await_previous_kernel();
    const int warp = uniform(thread_index() / 32);
    if (warp < 4) {
      shrink_registers<PRODUCER_REGISTERS>();
      if (warp < LOADING_WARPS) CacheProducer<true>(p, warp).run();
    } else {
      grow_registers<CONSUMER_REGISTERS>();
      warp < 8 ? Consumer<true>(p, warp - 4).run() : Consumer<false>(p, warp - 8).run();
    }
}
