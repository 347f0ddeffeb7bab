//! Gradients, and the weights that are likewise recomputed from the row statistics.
//!
//! A call prepares each query row, then makes passes over the scores. A pass by queries gives dQ; one
//! by keys gives dK, dV or both. Each sum of a pass has a fixed order.

mod estimate;
mod fp32;
mod hopper;
mod one_pass;
mod parts;
mod pass;
mod pieces;
mod portable;
mod prepared;
mod score_sums;

pub use fp32::HopperFp32Backward;
pub use hopper::HopperBackward;
pub use portable::PortableBackward;
pub use score_sums::add_weights;
