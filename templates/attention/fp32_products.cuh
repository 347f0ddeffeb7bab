#include "attention/fp32_tiles.cuh"

// clang-format off
{% set columns = BLOCK_Q if BY_KEYS else BLOCK_K -%}
{% set products = [
  {"n": columns, "a_in_registers": false, "transposed": false, "adds": false, "used": true},
  {"n": columns, "a_in_registers": false, "transposed": false, "adds": true, "used": true},
  {"n": columns, "a_in_registers": true, "transposed": false, "adds": false, "used": true},
  {"n": columns, "a_in_registers": true, "transposed": false, "adds": true, "used": true},
  {"n": 16, "a_in_registers": true, "transposed": true, "adds": false, "used": true},
  {"n": 16, "a_in_registers": true, "transposed": true, "adds": true, "used": true},
  {"n": 32, "a_in_registers": true, "transposed": true, "adds": false, "used": true},
  {"n": 32, "a_in_registers": true, "transposed": true, "adds": true, "used": true},
  {"n": 48, "a_in_registers": true, "transposed": true, "adds": false, "used": true},
  {"n": 48, "a_in_registers": true, "transposed": true, "adds": true, "used": true},
  {"n": 64, "a_in_registers": true, "transposed": true, "adds": false, "used": true},
  {"n": 64, "a_in_registers": true, "transposed": true, "adds": true, "used": true},
] -%}
{% include "ptx/wgmma.cuh" %}
// clang-format on

// ---- A warpgroup's two products on fp32. Each returns when it is done: with six products of parts to every
// score, another consumer's keep the tensor cores busy meanwhile.
//
// Tensor cores round their sums towards zero, which would add up along a row. So every block's sums start
// from zero and are added up outside, and corrections come before the leading terms or are summed apart.

constexpr int SCORES = BLOCK_COLUMNS / 2;

// The registers of a fragment DIM wide, as products pad it.
DEV constexpr int floats_for(int dim) { return ceil_div(dim, 16) * 8; }

template <class... Operands>
DEV void wgmma_set_or_add(bool is_first, Operands&&... operands) {
  is_first ? wgmma_set(operands...) : wgmma_add(operands...);
}

using SplitFragment = u32[THIRDS][SCORES / 2];

enum Terms { LEADING_TERM, CORRECTION_TERMS, ALL_TERMS };

// A running product of a fragment with one panel of a block.
template <int DIM, int PANEL, Terms TERMS>
class PanelProduct {
 public:
  DEV PanelProduct(const SplitFragment& left, SplitTile<BLOCK_COLUMNS, DIM> columns) {
    constexpr int STEPS = BLOCK_COLUMNS / 16, FIRST = TERMS == LEADING_TERM ? CORRECTIONS : 0;
    wgmma_begin();
#pragma unroll
    for (int i = FIRST * STEPS; i < (CORRECTIONS + (TERMS != CORRECTION_TERMS)) * STEPS; ++i) {
      const Term term = i / STEPS < CORRECTIONS ? correction(i / STEPS) : Term{0, 0};
      const u64 right = columns.rows_operand(term.right, PANEL, i % STEPS);
      wgmma_set_or_add(i == FIRST * STEPS, x, left[term.left] + i % STEPS * 4, right, Flag<true>{});
    }
    wgmma_commit();
  }

  // PENDING products have been started since.
  template <int PENDING>
  DEV void add_to(float (&sums)[floats_for(DIM)]) {
    wgmma_wait<PENDING>();
    pin(x);
#pragma unroll
    for (int i = 0; i < FLOATS; ++i) sums[START + i] += x[i];
  }

 private:
  static constexpr int START = PANEL * PANEL_COLUMNS / 2;
  static constexpr int FLOATS = clamp(floats_for(DIM) - START, 0, PANEL_COLUMNS / 2);
  float x[FLOATS];
};

// x = rows columns^T, where `ring` has the columns, with the bits that `add_scores` gives on warp products.
template <int DIM, class AnyRing>
DEV void set_scores(float (&x)[SCORES], SplitTile<64, DIM> rows, const AnyRing& ring) {
  constexpr int STEPS = ceil_div(DIM, 16);
  // Hoisted out of the loop, the descriptors would not fit the registers.
  const SplitTile<BLOCK_COLUMNS, DIM> columns = {uniform(ring.data())};
  rows.at = uniform(rows.at);
  // Shared memory can barely feed narrow products both operands, so the most used part goes through
  // registers.
  u32 leading[4 * STEPS];
#pragma unroll
  for (int step = 0; step < STEPS; ++step)
    load_matrices(leading + 4 * step, rows.matrices(thread_index() / 32 % 4 * 16, step));
  pin(leading);
  const auto issue = [&](float (&sums)[SCORES], bool is_first, Term term, int step) {
    const u64 right = columns.columns_operand(term.right, step);
    if (term.left == 0) {
      wgmma_set_or_add(is_first, sums, leading + 4 * step, right, Flag<false>{});
    } else {
      wgmma_set_or_add(is_first, sums, rows.columns_operand(term.left, step), right, Flag<false>{});
    }
  };
  float corrections[SCORES];
  ring.await_full();
  wgmma_begin();
#pragma unroll
  for (int i = 0; i < STEPS * CORRECTIONS; ++i)
    issue(corrections, i == 0, correction(i % CORRECTIONS), i / CORRECTIONS);
#pragma unroll
  for (int step = 0; step < STEPS; ++step) issue(x, step == 0, {0, 0}, step);
  wgmma_commit();
  wgmma_wait<0>();
  pin(x), pin(corrections);
#pragma unroll
  for (int i = 0; i < SCORES; ++i) x[i] += corrections[i];
}

// sums += left columns, where `ring` has the columns. If EXACT, a weight of 1 passes a value on to the last
// bit.
template <int DIM, bool EXACT, class AnyRing>
DEV void add_values(float (&sums)[floats_for(DIM)], const u32 (&left)[SCORES], const AnyRing& ring) {
  const SplitTile<BLOCK_COLUMNS, DIM> columns = {uniform(ring.data())};
  SplitFragment parts;
#pragma unroll
  for (int i = 0; i < SCORES; i += 2)
    split_pair(as_float(left[i]), as_float(left[i + 1]),
               [&](int part, u32 pair) { parts[part][i / 2] = pair; });
#pragma unroll
  for (int part = 0; part < THIRDS; ++part) pin(parts[part]);
  ring.await_full();
  // Each is added while the next runs, so two are in registers at a time.
  const auto add_last_two = [&](auto& earlier, auto&& last) {
    earlier.template add_to<1>(sums);
    last.template add_to<0>(sums);
  };
  PanelProduct<DIM, 0, EXACT ? LEADING_TERM : ALL_TERMS> first(parts, columns);
  if constexpr (EXACT && DIM > PANEL_COLUMNS) {
    PanelProduct<DIM, 0, CORRECTION_TERMS> second(parts, columns);
    first.template add_to<1>(sums);
    PanelProduct<DIM, 1, CORRECTION_TERMS> third(parts, columns);
    second.template add_to<1>(sums);
    add_last_two(third, PanelProduct<DIM, 1, LEADING_TERM>(parts, columns));
  } else if constexpr (EXACT) {
    add_last_two(first, PanelProduct<DIM, 0, CORRECTION_TERMS>(parts, columns));
  } else if constexpr (DIM > PANEL_COLUMNS) {
    add_last_two(first, PanelProduct<DIM, 1, ALL_TERMS>(parts, columns));
  } else {
    first.template add_to<0>(sums);
  }
}
