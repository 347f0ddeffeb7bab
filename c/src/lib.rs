//! The C library. `include/sdpa_tune.h` is generated from it, so its doc comments are written for C.
//!
//! Every function has the same terms: a pointer is null or to what its type says, a string ends with a zero, and a
//! handle came from this library and has not been freed. `docs/c.md` states them once.
#![allow(clippy::missing_safety_doc)]

mod builder;
mod log;
mod plan;
mod status;

pub use builder::*;
pub use log::*;
pub use plan::*;
pub use status::{Status, guarded, sdpa_tune_last_error};

/// The release of this library, as in "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn sdpa_tune_version() -> *const std::ffi::c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
