//! What our Python package and C library need beyond the public API: calls on tensors of any rank or by name,
//! and a record of calls. It may change in any release.

mod fold;
mod four_axes;
mod recorder;
mod runs;
mod scans;

pub use fold::View;
pub use four_axes::problem_of;
pub use recorder::Recorder;
pub use runs::Runs;
pub use scans::Scans;
pub use toml::{Table, Value};

pub use crate::{
    kernels::is_worth_scanning,
    runtime::{Buffer, Planned, device_obstacle},
};

pub fn invalid(message: String) -> crate::Error {
    crate::Error::new(crate::ErrorKind::Invalid, message)
}

/// If not, any address will do for the mask: the plan finds its elements in its summary.
pub fn reads_mask(plan: &crate::Plan) -> bool {
    plan.program().reads_mask
}
