//! A GPU made of fibers: each kernel's own source, compiled for the host against `../machine/`.
//!
//! Tests call it directly, or load its shared library in place of the driver and NVRTC.
//! `docs/testing.md` says what is modelled.

mod cache;
// The product's own, without the minutes that it takes to build the rest of that crate.
#[path = "../../../../src/identity/code.rs"]
mod code;
mod compiler;
mod driver;
mod launch;
mod source;

use std::env;

pub use compiler::Kernel;
pub use driver::{NAME, restart_on_it};
pub use launch::{Buffer, Grid, TensorMap};
pub use source::with_plain_instructions;

/// What decides the order of events: `SDPA_TUNE_TEST_SEED`, or 0.
pub fn seed() -> Result<u64, String> {
    let parse = |text: String| {
        text.parse().map_err(|_| format!("SDPA_TUNE_TEST_SEED is `{text}`; give a whole number"))
    };
    env::var("SDPA_TUNE_TEST_SEED").map_or(Ok(0), parse)
}
