// ---- The same, for a fragment at a Place.

template <int N>
struct BlockMask {
  TensorMask<N, false> mask;

  DEV void fetch(const Params& p, Need need, const Place& place) {
    mask.fetch(p, need, rows_of_head(place.batch, place.head, place.row), place.column);
  }

  DEV void condense(const Place&) {}

  DEV void apply(const Params& p, Need need, const Place& place, float (&s)[N], float& gain) {
    mask.apply(p, need, rows_of_head(place.batch, place.head, place.row), place.column, s, gain);
  }
};
