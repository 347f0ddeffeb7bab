//! The functions of `candle-flash-attn` on sdpa-tune's kernels, with gradients.
//!
//! ```no_run
//! use candle_core::{DType, Device, Tensor, Var};
//!
//! let device = Device::new_cuda(0)?;
//! let random = |heads| Tensor::randn(0f32, 1.0, (2, 1024, heads, 64), &device)?.to_dtype(DType::BF16);
//! let (q, k, v) = (Var::from_tensor(&random(8)?)?, random(2)?, random(2)?);
//!
//! let out = sdpa_tune_candle::flash_attn(&q, &k, &v, 0.125, true)?;
//! let q_grad = out.sum_all()?.backward()?.remove(&q);
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! Q, K and V share one of f16, bf16 and f32, and may be any views. Consecutive query heads share a head of K
//! and V. The result is contiguous, with Q's shape and V's head dim.
//!
//! Causality, windows and ALiBi align each sequence's last query with its last key. A query that sees no key
//! gets zeros.
//!
//! A call enqueues its work on the stream of Q's device, and does not wait for it. The first of a kind
//! compiles its kernels, unless the disk cache or a [bundle](set_runtime) has them.

#![warn(missing_docs)]
#![allow(clippy::too_many_arguments, reason = "the signatures are those of candle-flash-attn")]

mod call;
mod fixed;
mod launch;
mod memory;
mod op;
mod runtimes;
mod varlen;

pub use fixed::*;
pub use runtimes::{runtime, set_runtime};
/// The version of `sdpa-tune` whose `Runtime` [`set_runtime`] takes.
pub use sdpa_tune;
pub use varlen::*;

/// Programs can downcast it again, to learn its kind.
fn from_core(cause: sdpa_tune::Error) -> candle_core::Error {
    candle_core::Error::Cuda(Box::new(cause))
}
