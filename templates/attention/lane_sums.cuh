// The sum over this lane and those before it, in a fixed order.
template <class T>
DEV T running_sum(T sum) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T lower = shuffle(sum, max(lane_index() - distance, 0));
    if (lane_index() >= distance) sum += lower;
  }
  return sum;
}
