//! The search: compile the candidates, check them, and time those that are right.
//!
//! This process decides and compiles, and holds no GPU. Each GPU has a worker process, as a kernel that
//! faults or hangs spoils the process that ran it. So that a GPU rarely waits, a pool compiles the
//! kernels of all jobs in order, and a worker computes its next job's reference during the present one.

mod bench;
mod build;
mod channel;
mod contest;
mod inspect;
mod job;
mod neighbours;
mod outcome;
mod queue;
mod race;
mod run;
mod schedule;
mod serve;
mod skipped;
mod watch;
mod worker;

pub use bench::GpuRig;
pub use build::{Builder, Built, Toolchain};
pub use channel::GpuFacts;
pub use inspect::SOURCE as INSPECTOR_SOURCE;
pub use job::Job;
pub use outcome::{Candidate, Cause, Outcome, Rejection};
pub use run::run;
pub use schedule::{Budget, Limits};
pub use serve::{is_worker, serve};
pub use skipped::share_of_cells_skipped;
pub use worker::Worker;
#[cfg(feature = "internals")]
pub use {
    inspect::Inspected,
    job::Prepared,
    serve::{Admitted, Code, Rig},
};
