//! Whether a kernel is right: inputs, the error rule, and the cases that every family must pass.

mod expected;
mod inputs;
mod tensor;

pub use expected::{Accuracy, Expected, Mismatch};
pub use inputs::Inputs;
pub use tensor::{HostTensor, POISON};
