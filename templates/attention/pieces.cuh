#include "attention/mask.cuh"
#include "attention/products.cuh"
#include "attention/statistics.cuh"

// ---- S = row_qk column_qk^T and dP = row_vdo column_vdo^T on warp products. Of Q and K, `row_qk` is the
// one that has the tile's rows and `column_qk` the one that has a block's columns; likewise of V and dO.
//
// A step arrives as CHUNKS pieces, each a range of the head dims. Pieces pass through a ring of STAGES
// slots, one group of copies each, and one barrier a piece says both that it has landed and that the
// slot before it is free. With RESIDENT, the rows stay put. Otherwise they come with each piece.

constexpr int WARP_ROWS = 16 * ROW_TILES, SCORES = BLOCK_COLUMNS / COLUMN_WARPS / 2;
constexpr int PITCH = CHUNK * sizeof(Element) + 16, PITCH_V = CHUNK_V * sizeof(Element) + 16;

// Of a warp's scores, within the tile and the block.
DEV int first_row_of(int warp) { return warp / COLUMN_WARPS * WARP_ROWS; }
DEV int first_column_of(int warp) { return warp % COLUMN_WARPS * 2 * SCORES; }

// `Route` goes through the steps: it has `done()`, `place(p)` with the tile's first row, and `advance(p)`.
template <class Route>
class Pieces {
 public:
  // Chunk `last_chunk` of each step comes last, and so is still there when S and dP are complete.
  DEV Pieces(const Params& params, const Route& route, int last_chunk)
      : p(params), ahead(route), last(last_chunk) {
    if (RESIDENT && !ahead.done()) load_rows(shared_base(), ahead.place(p), 0);
#pragma unroll 1
    for (int i = 0; i < STAGES - 1; ++i) start(i);
  }

  // Receives the next step's pieces and, if it `computes`, adds their products for the warp's rows.
  DEV void multiply(float (&s)[ROW_TILES][SCORES], float (&dp)[ROW_TILES][SCORES], int warp, bool computes) {
#pragma unroll 1
    for (int piece = 0; piece < CHUNKS; ++piece) {
      await_copies<STAGES - 2>();
      sync_block();
      start(slot);
      slot = slot == STAGES - 1 ? 0 : slot + 1;
      if (!computes) continue;
      const u32 rows_at = RESIDENT ? shared_base() : current();
      add_scores<CHUNK, PITCH, PITCH>(s, rows_at + ROW_QK_AT + first_row_of(warp) * PITCH,
                                      current() + COLUMN_QK_AT + first_column_of(warp) * PITCH);
      if (NEEDS_DP)
        add_scores<CHUNK_V, PITCH_V, PITCH_V, true>(
            dp, rows_at + ROW_VDO_AT + first_row_of(warp) * PITCH_V,
            current() + COLUMN_VDO_AT + first_column_of(warp) * PITCH_V);
    }
  }

  // The slot of the piece that was received last.
  DEV u32 current() const { return slot_address(slot); }

 private:
  const Params& p;
  Route ahead;
  const int last;
  int slot = STAGES - 1, started = 0;

  static DEV u32 slot_address(int index) { return shared_base() + RING_AT + index * SLOT_BYTES; }

  // Past the last step the group stays empty, which keeps the count of groups in step.
  DEV void start(int into) {
    if (!ahead.done()) {
      const Place place = ahead.place(p);
      const u32 to = slot_address(into);
      const bool is_last = CHUNKS == 1 || ++started == CHUNKS;
      const int chunk = CHUNKS == 1 ? 0 : (last + started) % CHUNKS;
      if (!RESIDENT) load_rows(to, place, chunk);
      load<COLUMN_AXIS, false, BLOCK_COLUMNS>(to + COLUMN_QK_AT, place, place.column, chunk);
      if (NEEDS_DP || MAKES_DV && is_last)
        load<COLUMN_AXIS, true, BLOCK_COLUMNS>(to + COLUMN_VDO_AT, place, place.column, chunk);
      if (COLUMN_AXIS == QUERIES && is_last) load_statistics(to + STATS_AT, place);
      if (is_last) started = 0, ahead.advance(p);
    }
    commit_copies();
  }

  DEV void load_rows(u32 to, const Place& place, int chunk) const {
    load<ROW_AXIS, false, TILE_ROWS>(to + ROW_QK_AT, place, place.row, chunk);
    if (NEEDS_DP) load<ROW_AXIS, true, TILE_ROWS>(to + ROW_VDO_AT, place, place.row, chunk);
  }

  static KvElement stored_type(Flag<true>);
  static Element stored_type(Flag<false>);

  template <Axis AXIS, bool OF_VALUES, int ROWS>
  DEV void load(u32 to, const Place& place, int first_row, int chunk) const {
    constexpr bool OF_KEYS = AXIS == KEYS;
    constexpr int WIDTH = OF_VALUES ? CHUNK_V : CHUNK, DIM = OF_VALUES ? HEAD_DIM_V : HEAD_DIM;
    constexpr int VECTOR = OF_KEYS ? KV_VECTOR : OF_VALUES ? OUT_GRAD_VECTOR : Q_VECTOR;
    const Tensor& tensor = OF_KEYS ? (OF_VALUES ? p.v : p.k) : OF_VALUES ? p.out_grad : p.q;
    const int head = OF_KEYS ? place.head / (OF_VALUES ? p.group_v : p.group_k) : place.head;
    const char* first =
        place.sequence.row(AXIS, tensor, head, first_row) + chunk * WIDTH * tensor.column_stride;
    const int rows = place.sequence.length(p, AXIS) - first_row;
    const auto row_at = [&](int row) { return SourceRow{first + row * tensor.row_stride, row < rows}; };
    using Stored = decltype(stored_type(Flag<OF_KEYS>{}));
    copy_tile<Stored, VECTOR, ROWS, WIDTH, OF_VALUES ? PITCH_V : PITCH>(to, row_at, DIM - chunk * WIDTH,
                                                                        tensor.column_stride);
  }

  DEV void load_statistics(u32 to, const Place& place) const {
    const char* from = statistic_address(p, place.sequence, place.head, place.column, OFFSET);
    const int own_bytes = groups_from(p, place.sequence, place.column, BLOCK_COLUMNS) * GROUP_BYTES;
#pragma unroll 1
    for (int at = 16 * thread_index(); at < BLOCK_COLUMNS / 16 * GROUP_BYTES; at += 16 * THREADS)
      copy_async<16>(to + at, from + at, !PACKED || at < own_bytes);
  }
};

// Adds the part of dP that comes from the gradient of the returned weights.
DEV void add_weights_gradient(const Params& p, const Place& place, float (&dp)[SCORES]) {
  // {% if WEIGHTS_GRAD %}
  for_each_element<Element, SCORES>(p, p.weights_grad, place, [&](int i, Element element) {
    dp[i] = fmaf(to_float(element), p.head_share, dp[i]);
  });
  // {% endif %}
}
