#include "ptx/bits.cuh"
#include "attention/summary.cuh"

// ==== Reads a mask tensor's distinct elements once, and writes their summary.
//
// A thread block takes the 64 rows of one segment, and each warp a band of them. A band that holds one
// element throughout is done in one sweep. In any other, a thread takes one row of one cell at a time,
// as aligned 16-byte chunks whatever the row's own alignment, and shifts the surplus out afterwards.

constexpr bool ADDITIVE = !SAME<Mask, Bool>;
constexpr int CHUNK_ELEMENTS = 16 / sizeof(Mask), CHUNKS = CELL / CHUNK_ELEMENTS;
constexpr int BAND_ROWS = CELL / (THREADS / 32), SEGMENT_BYTES = SEGMENT * sizeof(Mask);

// fp16's lowest number, or else -1e9 as bf16 rounds it.
constexpr float FILL = SAME<Mask, F16> ? -65504.f : -9.9e8f;

// A bit for each element. Only `open` is used for a boolean mask.
template <class Word>
struct Classes {
  Word open, nonzero, finite, unmasked;

  template <class Other, class Move>
  DEV void add(const Classes<Other>& other, Move move) {
    open |= move(other.open), nonzero |= move(other.nonzero);
    finite |= move(other.finite), unmasked |= move(other.unmasked);
  }
};

DEV Classes<u32> classify(Bool element) { return {element.bits != 0}; }
template <class Float>
DEV Classes<u32> classify(Float element) {
  const float x = to_float(element);
  return {!(x <= FILL), x != 0.f, x != minus_infinity(), x > FILL / 4};
}

// A bit for each byte of the word that is not zero.
DEV u32 nonzero_bytes(u32 word) {
  const u32 high_bits = ((word & 0x7f7f7f7f) + 0x7f7f7f7f | word) & 0x80808080;
  return high_bits * 0x00204081 >> 28;
}

DEV Classes<u32> classify(const Words<4>& chunk) {
  Classes<u32> classes = {};
#pragma unroll
  for (int i = 0; i < (ADDITIVE ? CHUNK_ELEMENTS : 4); ++i) {
    if constexpr (ADDITIVE) {
      const u32 bits = chunk.word[i * sizeof(Mask) / 4] >> i * sizeof(Mask) % 4 * 8;
      classes.add(classify(Mask{decltype(Mask::bits)(bits)}), [&](u32 bit) { return bit << i; });
    } else {
      classes.open |= nonzero_bytes(chunk.word[i]) << 4 * i;
    }
  }
  return classes;
}

// The `count` elements from `at` on, in the low bits. Higher bits are arbitrary.
DEV Classes<u64> classify_row(const Params& p, const char* at, int count) {
  Classes<u64> classes = {};
  const int misalignment = u64(at) % 16, surplus = misalignment / sizeof(Mask);
  const char* aligned = at - misalignment;
  if (p.mask.column_stride != sizeof(Mask) || aligned < p.mask.data ||
      aligned + 16 * (CHUNKS + (surplus > 0)) > p.mask_end) {
#pragma unroll 8
    for (int i = 0; i < count; ++i) {
      classes.add(classify(load_global<Mask>(at + i * p.mask.column_stride)),
                  [&](u64 bit) { return bit << i; });
    }
    return classes;
  }
  Words<4> chunks[CHUNKS + 1] = {};
#pragma unroll
  for (int i = 0; i <= CHUNKS; ++i) {
    if (i < CHUNKS || surplus) chunks[i] = load_global<Words<4>>(aligned + 16 * i);
  }
#pragma unroll
  for (int i = 0; i < CHUNKS; ++i)
    classes.add(classify(chunks[i]), [&](u64 bits) { return bits << i * CHUNK_ELEMENTS; });
  if (!surplus) return classes;
  Classes<u64> shifted = {};
  shifted.add(classes, [&](u64 bits) { return bits >> surplus; });
  shifted.add(classify(chunks[CHUNKS]), [&](u64 bits) { return bits << (CELL - surplus); });
  return shifted;
}

// Whether the whole band from `at` on equals `element`, and so do the ends of the chunks that it cuts.
// Most bands of most masks do, and a warp sees that at the speed of memory, as its lanes read side by side.
DEV bool is_uniform(const Params& p, const char* at, Mask element) {
  if (p.mask.column_stride != sizeof(Mask) || at - u64(at) % 16 < p.mask.data ||
      at + (BAND_ROWS - 1) * p.mask.row_stride + SEGMENT_BYTES + 15 > p.mask_end) {
    return false;
  }
  const u32 repeated = element.bits * (~0u / decltype(Mask::bits)(~0u));
  const auto differences = [&](const char* within) {
    const Words<4> chunk = load_global<Words<4>>(within - u64(within) % 16);
    return chunk.word[0] ^ repeated | chunk.word[1] ^ repeated | chunk.word[2] ^ repeated |
           chunk.word[3] ^ repeated;
  };
  u32 differing = differences(at + lane_index() % BAND_ROWS * p.mask.row_stride + SEGMENT_BYTES - 1);
#pragma unroll 1
  for (int offset = 0; offset < SEGMENT_BYTES; offset += 32 * 16) {
#pragma unroll
    for (int row = 0; row < BAND_ROWS; ++row)
      differing |= differences(at + row * p.mask.row_stride + offset + 16 * lane_index());
  }
  return !any_lane(differing);
}

// Exchanges the bits in `low` with those `distance` above them.
DEV u32 swap_bits(u32 x, u32 low, int distance) {
  const u32 differing = (x ^ x >> distance) & low;
  return x ^ differing ^ differing << distance;
}

// Moves the bit of key 8 j + 2 lane + e to 16 lane + 2 j + e, where that lane of a quad wants it.
DEV Words<2> in_lane_order(u64 bits) {
  const auto transposed = [](u32 x) { return swap_bits(swap_bits(x, 0x00cc00cc, 6), 0x0000f0f0, 12); };
  const u32 low = transposed(bits), high = transposed(bits >> 32);
  return {pick_bytes(low, high, 0x5140), pick_bytes(low, high, 0x7362)};
}

DEV int lowest_of(u64 bits) { return u32(bits) ? lowest_bit(bits) : 32 + lowest_bit(bits >> 32); }

DEV bool is_value(const char* at) {
  const Classes<u32> classes = classify(load_global<Mask>(at));
  return classes.open & classes.nonzero;
}

extern "C" __global__ void __launch_bounds__(THREADS, ADDITIVE ? 2 : 4)
    scan_mask(const __grid_constant__ Params p) {
  const int segment = block_index() % p.segments, strip = block_index() / p.segments;
  const int cell_row = strip % p.cell_rows, head = strip / p.cell_rows % p.heads,
            batch = strip / p.cell_rows / p.heads;
  const int place = thread_index() % SEGMENT_CELLS, cell = segment * SEGMENT_CELLS + place;
  const int rows = min(CELL, p.rows - cell_row * CELL), count = clamp(p.columns - cell * CELL, 0, CELL);
  const char* corner = p.mask.row(batch, head, cell_row * CELL) + cell * CELL * p.mask.column_stride;
  await_previous_kernel();

  // A cell of a real bias is read by the attention kernel anyway, so two corners settle it. The
  // first of a segment is still read here, for its unmasked keys.
  const bool settled = ADDITIVE && rows > 8 && count > 0 && place > 0 &&
                       (is_value(corner + (count - 1) * p.mask.column_stride) &
                        is_value(corner + (rows - 1) * p.mask.row_stride));
  u32 kinds = settled ? HAS_OPEN | HAS_VALUE : 0;

  const int band = thread_index() / 32 * BAND_ROWS;
  Classes<u64> common = {};
  bool is_common = band + BAND_ROWS <= rows && p.columns - segment * SEGMENT >= SEGMENT && !any_lane(settled);
  if (is_common) {
    const char* at = corner + band * p.mask.row_stride - place * CELL * p.mask.column_stride;
    const Mask element = load_global<Mask>(at);
    is_common = is_uniform(p, at, element);
    common.add(classify(element), [](u64 bit) { return -bit; });
  }

  for (int first = band; first < min(band + BAND_ROWS, rows); first += 32 / SEGMENT_CELLS) {
    const int row = first + lane_index() / SEGMENT_CELLS;
    u32 unmasked = NO_KEY;
    if (row < rows && count > 0 && !settled) {
      const Classes<u64> classes =
          is_common ? common : classify_row(p, corner + row * p.mask.row_stride, count);
      const u64 exists = ~0ull >> (CELL - count), open = classes.open & exists,
                closed = ~classes.open & exists;
      kinds |= (open ? HAS_OPEN : 0) | (closed ? HAS_CLOSED : 0);
      kinds |= (open & classes.nonzero ? HAS_VALUE : 0) | (closed & classes.finite ? HAS_FILL : 0);
      if (classes.unmasked & exists) unmasked = place * CELL + lowest_of(classes.unmasked);
      store_global(p.mask_bits.row(batch, head, cell_row * CELL + row) + cell * p.mask_bits.column_stride,
                   in_lane_order(open));
    }
    if constexpr (ADDITIVE) {
#pragma unroll
      for (int distance = 1; distance < SEGMENT_CELLS; distance *= 2)
        unmasked = min(unmasked, shuffle_xor(unmasked, distance));
      char* at =
          p.unmasked_keys.row(batch, head, cell_row * CELL + row) + segment * p.unmasked_keys.column_stride;
      if (row < rows && place == 0) store_global(at, u16(unmasked));
    }
  }

  // The four bits of each of the eight cells fill one word, which every warp leaves in shared memory.
  const u32 warp_kinds = or_over_lanes(kinds << 4 * place);
  if (lane_index() == 0) store_shared(shared_base() + thread_index() / 32 * 4, warp_kinds);
  sync_block();
  if (thread_index() >= SEGMENT_CELLS || count == 0) return;
  u32 all_kinds = 0;
#pragma unroll
  for (int warp = 0; warp < THREADS / 32; ++warp) all_kinds |= load_shared<u32>(shared_base() + 4 * warp);
  store_global(p.mask_cells.row(batch, head, cell_row) + cell, u8(all_kinds >> 4 * place & 15));
}
