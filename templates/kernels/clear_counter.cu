// ==== Clears a counter of jobs. Unlike the driver's fill, it lets the next kernel start beside it.

extern "C" __global__ void __launch_bounds__(THREADS) clear_counter(const __grid_constant__ Params p) {
  await_previous_kernel();
  if (thread_index() == 0) store_global(p.counter, 0);
}
