#include "attention/sequence.cuh"

// ---- Where keys lie in a cache. With no table, a sequence's page is its batch entry.

struct KeyPlace {
  int page = 0, row = -1;  // the row is negative for a key that is not to be read

  // It asks the table for the page, and does not wait for it. The position must be within `len_k`.
  static DEV KeyPlace at(const Params& p, int batch, int position) {
    const Tensor& table = p.page_table;
    return {table.data
                ? load_global<int>(table.row(batch, 0, 0) + position / p.page_keys * table.column_stride)
                : batch,
            position % p.page_keys};
  }

  DEV bool exists(const Params& p) const { return row >= 0 && u32(page) < u32(p.pages); }
  DEV bool is_bad(const Params& p) const { return row >= 0 && u32(page) >= u32(p.pages); }

  // Null unless it exists.
  DEV char* address(const Params& p, const Tensor& tensor, int head) const {
    return exists(p) ? tensor.row(page, head, row) : nullptr;
  }
};

// {% if BLOCK_K is defined %}
#include "attention/rules.cuh"

// An address in each of the first ROWS lanes, or with more than 32 rows two in each.
template <int ROWS>
struct RowAddresses {
  static_assert(ROWS <= 64);
  const char* own[ceil_div(ROWS, 32)];

  // The whole warp asks together, for rows of the same 32.
  DEV const char* operator[](int row) const {
    const char* candidate = ROWS > 32 && row >= 32 ? own[(ROWS - 1) / 32] : own[0];
    return reinterpret_cast<const char*>(shuffle(reinterpret_cast<u64>(candidate), row % 32));
  }
};

// The places of COUNT runs of RUN keys, which a warp's lanes share out. No run crosses a page. One that no
// query of the sequence sees is not looked up, as the table and the cache may hold anything for it.
template <int COUNT, int RUN = 1>
struct KeyPlaces {
  KeyPlace own[ceil_div(COUNT, 32)];

  DEV void look_up(const Params& p, const Sequence& sequence, int first_key) {
    const int first_seen = visible_keys(p, sequence, 0).start;
#pragma unroll
    for (int i = 0; i < ceil_div(COUNT, 32); ++i) {
      const int run = 32 * i + lane_index(), key = first_key + RUN * run;
      const bool is_seen = run < COUNT && key < sequence.keys && key + RUN > first_seen;
      own[i] = is_seen ? KeyPlace::at(p, sequence.batch, sequence.first_key + key) : KeyPlace{};
    }
  }

  DEV bool has_bad_page(const Params& p) const {
    return any_lane(own[0].is_bad(p) || own[(COUNT - 1) / 32].is_bad(p));
  }

  DEV RowAddresses<COUNT> in(const Params& p, const Tensor& tensor, int head) const {
    RowAddresses<COUNT> rows;
#pragma unroll
    for (int i = 0; i < ceil_div(COUNT, 32); ++i) rows.own[i] = own[i].address(p, tensor, head);
    return rows;
  }
};
// {% endif %}
