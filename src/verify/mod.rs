//! Whether a kernel is right: inputs, the error rule, and the cases that every family must pass.

mod device;
mod expected;
mod inputs;
mod tensor;

pub use device::DeviceTensors;
pub use expected::{Accuracy, Expected, Mismatch};
pub use inputs::{Contents, Inputs};
pub use tensor::{HostTensor, POISON};
