#include "attention/finish.cuh"
#include "attention/stretches.cuh"

// ---- What a job keeps of a fragment's earlier stretches. It merges them exactly as `Partial` does.

// A thread's weighted values, in its local memory.
template <int N>
struct LocalValues {
  using Room = Floats<4>[N / 4];
  Floats<4>* fours;

  // Only an index that the compiler cannot know keeps an array out of the registers.
  static DEV LocalValues in(Room& room) { return {room + uniform(0)}; }

  DEV Floats<4> load(int index) const { return fours[index]; }
  DEV void store(int index, Floats<4> values) const { fours[index] = values; }
};

class StretchSums {
 public:
  static constexpr bool NOTES_ROUNDING = true;

  DEV void reset() {
    has_values = false;
    rows[0] = rows[1] = {minus_infinity()};
  }

  // Ends a stretch. Its values follow, with `keep` or, after the last, with `complete`.
  template <class AnySoftmax>
  DEV void count(const AnySoftmax& softmax) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowSums own = {softmax.max_of(half), softmax.exact_sum_of(half), softmax.sum_of(half)};
      if constexpr (STRETCHED) {
        blends[half] = rows[half].merge(own);
      } else {
        rows[half] = own;
      }
    }
  }

  template <int N, class Values>
  DEV void complete(float (&o)[N], const Values& earlier) const {
    if (!STRETCHED || !has_values) return;
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      const Floats<4> four = merged(earlier.load(i / 4), o + i);
#pragma unroll
      for (int j = 0; j < 4; ++j) o[i + j] = four.x[j];
    }
  }

  template <int N, class Values>
  DEV void keep(const float (&o)[N], const Values& earlier) {
    if (has_values) {
#pragma unroll
      for (int i = 0; i < N; i += 4) earlier.store(i / 4, merged(earlier.load(i / 4), o + i));
    } else {
#pragma unroll
      for (int i = 0; i < N; i += 4) earlier.store(i / 4, {o[i], o[i + 1], o[i + 2], o[i + 3]});
    }
    has_values = true;
  }

  // For what all of a row's scores lacked.
  DEV void shift(int half, float score) { rows[half].row_max += score; }

  // The totals that `finish_rows` takes.
  DEV float max_of(int half) const { return rows[half].row_max; }
  DEV float sum_of(int half) const { return rows[half].rounded; }
  DEV float exact_sum_of(int half) const { return rows[half].sum; }

 private:
  RowSums rows[2];
  Blend blends[2];
  bool has_values;

  DEV Floats<4> merged(Floats<4> four, const float* later) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) four.x[i] = blends[half_of(i)](four.x[i], later[i]);
    return four;
  }
};
