//! The adapter on GPU 0, or on the simulated driver, against candle's unfused attention on the CPU.
//!
//! The simulated driver has only those of candle's kernels that are in `tests/toolkit/kernels.cpp`, so
//! tensors are made on the CPU and copied. Each distinct kernel costs a compile: give a new test the dtype
//! and rules of another.

mod fixed;
mod paged;
mod reference;
mod refusals;
mod support;
mod varlen;
