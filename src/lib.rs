//! Generates, tunes and dispatches attention kernels for NVIDIA GPUs.
//!
//! Describe a [`Problem`], have a [`Runtime`] plan it, and run the [`Plan`] on your own stream:
//!
//! ```no_run
//! use sdpa_tune::{Causal, DType, Problem, Runtime, Tensors, half::bf16};
//!
//! let runtime = Runtime::new(0)?;
//! let plan = runtime.plan(&Problem::builder(DType::Bf16, [2, 8, 1024, 64]).causal(Causal::TopLeft).build()?)?;
//!
//! let stream = runtime.context().default_stream();
//! let tensor = || stream.alloc_zeros::<bf16>(2 * 8 * 1024 * 64);
//! let (q, k, v, mut out) = (tensor()?, tensor()?, tensor()?, tensor()?);
//! let mut workspace = stream.alloc_zeros::<u8>(plan.workspace_bytes().max(1))?;
//! plan.run(&stream, Tensors::new(&q, &k, &v, &mut out).workspace(&mut workspace))?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`Tensors::backward`] shows training, [`MaskScan`] a mask that many calls share,
//! [`ProblemBuilder::paged`] a server's cache, and [`Plan::run_raw`] memory that cudarc does not own.
//!
//! It runs on Linux, and builds with no CUDA toolkit: the driver and NVRTC are loaded at run time. A program that
//! depends on cudarc too, as through candle, chooses its linking and its CUDA version freely. The default
//! feature `cli` adds the tuner and the `sdpa-tune` command.
//!
//! Every later release keeps working with programs written against what is documented here.

#![cfg_attr(not(feature = "internals"), warn(missing_docs))]
// Shared modules also hold what only the tuner calls. The default build finds what nothing calls.
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports))]

mod arch;
#[doc(hidden)]
pub mod bindings;
mod bundle;
mod cache;
#[cfg(feature = "cli")]
mod cli;
mod cuda;
mod db;
mod error;
mod files;
mod function;
mod identity;
mod kernels;
mod kind;
#[cfg(feature = "cli")]
mod log;
mod plan;
mod problem;
#[cfg(feature = "cli")]
mod reference;
mod render;
mod runtime;
mod threads;
#[cfg(feature = "cli")]
mod tune;
#[cfg(feature = "cli")]
#[cfg_attr(not(feature = "internals"), allow(dead_code, unused_imports, reason = "the simulator calls them"))]
mod verify;
mod workload;

/// For our own executable and Python package. It may change in any release.
#[cfg(feature = "cli")]
#[doc(hidden)]
pub use cli::command_line;
pub use db::{Origin, Source};
pub use error::{Error, ErrorKind, Result};
pub use function::{Expr, Scalar};
/// For our own Python package. It may change in any release.
#[cfg(feature = "cli")]
#[doc(hidden)]
pub use log::start_logging;
pub use problem::{Causal, DType, MergeBuilder, MergeTensor, Operand, Problem, ProblemBuilder, Weights};
pub use runtime::{
    Element, Entry, Index, MaskScan, Merge, OnMiss, Plan, PreparedMask, RawTensors, Runtime, RuntimeBuilder,
    Scheduler, Tensors,
};
/// The versions of `cudarc`, `float8` and `half` whose streams, slices and elements [`Plan::run`] takes.
pub use {cudarc, float8, half};

/// For this repository's tests and benchmarks. Anything here may change in any release.
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals {
    macro_rules! expose {
        ($($module:ident),*) => { $(pub mod $module { pub use crate::$module::*; })* };
    }
    expose! {
        arch, bundle, cache, cuda, db, files, function, identity, kernels, kind, plan, problem, render, tune,
        verify, workload
    }
}
