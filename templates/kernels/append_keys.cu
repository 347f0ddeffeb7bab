#include "ptx/fp8.cuh"
#include "attention/pages.cuh"

// ==== Writes new keys and values into a cache. With ROTARY it turns the keys on the way, and leaves the
// turned queries in the workspace.
//
// A thread block takes EACH * THREADS elements of one token, over its heads: first come those of K, then of
// V, then of Q.

// The nearest 8-bit float, or the largest.
template <class T>
DEV u8 to_fp8(float x) {
  constexpr int BITS = SAME<T, E4M3> ? 3 : 2, BIAS = SAME<T, E4M3> ? 7 : 15;
  if (x != x) return 0x7f;
  const float size = fminf(fabsf(x), SAME<T, E4M3> ? 448.f : 57344.f);
  // Adding this leaves a subnormal's digits in the lowest bits.
  const float anchor = as_float(127 + 24 - BIAS - BITS << 23);
  const u32 to_even = (1 << 22 - BITS) - 1 + (as_bits(size) >> 23 - BITS & 1);
  const u32 magnitude = size < as_float(128 - BIAS << 23)
                            ? as_bits(size + anchor) - as_bits(anchor)
                            : (as_bits(size) + to_even >> 23 - BITS) - (127 - BIAS << BITS);
  return as_bits(x) >> 31 << 7 | magnitude;
}

template <class T>
DEV T rounded(float x) {
  if constexpr (sizeof(T) == 1) {
    return {to_fp8<T>(x)};
  } else if constexpr (sizeof(T) == 2) {
    return {u16(pack_pair<T>(x, 0.f))};
  } else {
    return {as_bits(x)};
  }
}

template <class T>
DEV float element(const char* row, const Tensor& tensor, int column) {
  return to_float(load_global<T>(row + column * tensor.column_stride));
}

// {% if ROTARY %}
DEV float turned(const Params& p, const char* row, const Tensor& tensor, int column, i64 position) {
  const float own = element<Element>(row, tensor, column);
  if (column >= 2 * p.pairs) return own;
  if (position < 0 || position >= p.positions) return not_a_number();
  const bool is_second = p.interleaved ? column % 2 : column >= p.pairs;
  const int apart = p.interleaved ? 1 : p.pairs,
            pair = p.interleaved ? column / 2 : column - is_second * apart;
  const float other = element<Element>(row, tensor, is_second ? column - apart : column + apart);
  const float cosine = element<Rotary>(p.rotary_cos.row(0, 0, position), p.rotary_cos, pair);
  const float sine = element<Rotary>(p.rotary_sin.row(0, 0, position), p.rotary_sin, pair);
  return fmaf(own, cosine, rounded_product(is_second ? other : -other, sine));
}
// {% else %}
DEV float turned(const Params&, const char* row, const Tensor& tensor, int column, i64) {
  return element<Element>(row, tensor, column);
}
// {% endif %}

// A row of a tensor of new keys or of queries.
struct Token {
  int batch, row;  // in the tensor
  int index;       // among its sequence's rows there, or negative if no sequence has it

  DEV Token(const Params& p, Axis axis, int token) {
    const char* offsets = axis == KEYS ? p.key_offsets : p.query_offsets;
    const int rows = axis == KEYS ? p.new_keys : p.len_q;
    row = token % rows;
    const auto starts_by = [&](int, int offset) { return offset <= row; };
    batch = offsets ? Sequence::last_that(p, axis, starts_by).batch : token / rows;
    const Stretch own(offsets, batch, rows);
    index = row - own.first < own.count && !own.is_malformed ? row - own.first : -1;
  }

  DEV i64 first_position(const Params& p) const {
    return integer_or(p.rotary_positions, batch, Sequence::stored_keys(p, batch));
  }
};

// All loads come first, as the compiler cannot move one past a store.
template <class T, class Read, class Address>
DEV void copy_elements(int piece, int heads, const Divisor& width, Read read, Address address) {
  float values[EACH];
  const auto at = [&](int i) { return (piece * EACH + i) * THREADS + thread_index(); };
#pragma unroll
  for (int i = 0; i < EACH; ++i) values[i] = at(i) / width < heads ? read(at(i) / width, at(i) % width) : 0.f;
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    if (at(i) / width < heads) store_global(address(at(i) / width, at(i) % width), rounded<T>(values[i]));
  }
}

// `which` is 0 for K and 1 for V.
DEV void append(const Params& p, int which, int block) {
  const Token token(p, KEYS, block / p.pieces[which]);
  const int stored = Sequence::stored_keys(p, token.batch);
  if (token.index < 0 || stored < 0 || stored >= p.len_k - token.index) return;
  const KeyPlace place = KeyPlace::at(p, token.batch, stored + token.index);
  if (!place.exists(p)) return;
  const Tensor &from = p.sources[which], &to = p.targets[which], &scales = p.scales[which];
  const i64 position = token.first_position(p) + token.index;
  const auto read = [&](int head, int column) {
    const char* row = from.row(token.batch, head, token.row);
    const float x = which == 0 ? turned(p, row, from, column, position) : element<Element>(row, from, column);
    if constexpr (sizeof(KvElement) > 1) return x;
    return exact_quotient(
        x, p.scale[which] * (scales.data ? load_global<float>(scales.row(token.batch, head, 0)) : 1.f));
  };
  const auto address = [&](int head, int column) {
    return place.address(p, to, head) + column * to.column_stride;
  };
  copy_elements<KvElement>(block % p.pieces[which], p.head_counts[which], p.widths[which], read, address);
}

DEV void turn_queries(const Params& p, int block) {
  const Token token(p, QUERIES, block / p.pieces[2]);
  if (token.index < 0) return;
  const Tensor &from = p.sources[2], &to = p.targets[2];
  const i64 position = token.first_position(p) + (p.queries_advance ? token.index : 0);
  const auto read = [&](int head, int column) {
    return turned(p, from.row(token.batch, head, token.row), from, column, position);
  };
  const auto address = [&](int head, int column) {
    return to.row(token.batch, head, token.row) + column * to.column_stride;
  };
  copy_elements<Element>(block % p.pieces[2], p.head_counts[2], p.widths[2], read, address);
}

extern "C" __global__ void __launch_bounds__(THREADS) append_keys(const __grid_constant__ Params p) {
  await_previous_kernel();
  const int block = block_index();
  if (block < p.block_ends[0]) {
    append(p, 0, block);
  } else if (block < p.block_ends[1]) {
    append(p, 1, block - p.block_ends[0]);
  } else if (ROTARY) {
    turn_queries(p, block - p.block_ends[1]);
  }
}
