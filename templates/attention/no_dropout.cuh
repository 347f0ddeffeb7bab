// ---- This kernel has no dropout.

template <int N>
struct Kept {
  DEV bool operator[](int) const { return true; }
};

DEV float kept_gain(const Params&) { return 1.f; }

struct Dropout {
  Dropout() = default;
  DEV Dropout(const Params&, int, int) {}

  template <int N>
  DEV Kept<N> draw(const Params&, int, int) const {
    return {};
  }
  template <int N>
  DEV Kept<N> draw_singly(const Params&, int, int) const {
    return {};
  }
};
