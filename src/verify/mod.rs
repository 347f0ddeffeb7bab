//! Whether a kernel is right: inputs, the error rule, and the cases that every family must pass.

mod case;
mod cases;
mod check;
mod device;
mod expected;
mod gpu;
mod inputs;
#[cfg(test)]
mod planning;
mod tensor;

pub use check::{Backend, Call, Check, Stop};
pub use device::DeviceTensors;
pub use expected::{Accuracy, Expected, Mismatch};
pub use gpu::{Gpu, Report, sweep};
pub use inputs::{Contents, Inputs};
pub use tensor::{HostTensor, POISON, lowest, read_row, row_offset};
