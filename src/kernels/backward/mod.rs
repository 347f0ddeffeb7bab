//! Gradients, and the weights that are likewise recomputed from the row statistics.
//!
//! A call prepares each query row, then makes passes over the scores. A pass by queries gives dQ; one
//! by keys gives dK, dV or both. Sums have a fixed order, but for a dQ that the pass by keys adds up, and for
//! the gradients of tables.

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
