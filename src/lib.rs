//! Generates, tunes and dispatches attention kernels for NVIDIA GPUs.

#![cfg_attr(not(feature = "internals"), warn(missing_docs))]
// Shared modules also hold what only the tuner calls. The default build finds what nothing calls.
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports))]

mod arch;
mod bundle;
mod cache;
#[cfg(feature = "cli")]
mod cli;
mod cuda;
mod db;
mod error;
mod files;
mod kernels;
mod plan;
mod problem;
#[cfg(feature = "cli")]
mod reference;
mod render;
mod runtime;
#[cfg(feature = "cli")]
mod tune;
#[cfg(feature = "cli")]
#[cfg_attr(not(feature = "internals"), allow(dead_code, unused_imports, reason = "the simulator calls them"))]
mod verify;
mod workload;

#[cfg(feature = "cli")]
pub use cli::{command_line, hosted_command_line};
pub use db::{Origin, Source};
pub use error::{Error, ErrorKind, Result};
pub use problem::{Causal, DType, Operand, Problem, ProblemBuilder, Weights};
pub use runtime::{
    Element, MaskScan, OnMiss, Plan, PreparedMask, RawTensors, Runtime, RuntimeBuilder, Tensors,
};
/// The versions of `cudarc` and `half` whose streams, slices and elements [`Plan::run`] takes.
pub use {cudarc, half};

/// For this repository's tests and benchmarks. Anything here may change in any release.
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals {
    macro_rules! expose {
        ($($module:ident),*) => { $(pub mod $module { pub use crate::$module::*; })* };
    }
    expose!(arch);
    expose!(bundle);
    expose!(cache);
    expose!(cuda);
    expose!(db);
    expose!(files);
    expose!(kernels);
    expose!(plan);
    expose!(problem);
    expose!(render);
    expose!(tune);
    expose!(verify);
    expose!(workload);
}
