//! Whether a kernel is right: inputs, the error rule, and the cases that every family must pass.

mod cache;
mod case;
pub(crate) mod cases;
mod check;
mod device;
mod dominated;
mod expected;
mod gpu;
mod inputs;
mod invariance;
mod isolation;
mod output;
#[cfg(test)]
mod planning;
pub mod random_functions;
mod run;
mod sample;
mod tensor;

pub use check::Check;
pub use device::DeviceTensors;
pub use expected::{Expected, Piece};
pub use gpu::{Gpu, Report, sweep};
pub use inputs::{Contents, Inputs, Writer};
pub use invariance::Invariance;
pub use output::{Accuracy, Mismatch, Output};
pub use run::{Backend, Run, Stop, forward_program};
pub use tensor::{HostTensor, POISON, lowest, read_row, row_offset};
