//! What an invariant call leaves no config to choose, as it decides the bits.

use super::{
    arguments::{Arguments, keys_in_reach, sharing_heads},
    schedule::is_decoding,
};
use crate::{
    arch::Target,
    error::{Result, ensure},
    problem::{Causal, Options, Problem},
};

/// The keys of a first stretch, as `templates/attention/stretches.cuh` has them. Wide heads have twice as many.
pub const LEAST_STRETCH: u32 = 512;

/// The keys of a block, in every kernel.
pub const BLOCK_K: u32 = 64;

/// A wide head's earlier stretches fit no shared memory, so merging them costs more.
fn first_stretch(problem: &Problem) -> u32 {
    if problem.widest_head_dim() > 128 { 2 * LEAST_STRETCH } else { LEAST_STRETCH }
}

/// The keys of a first stretch, if the call is invariant.
pub fn stretch(problem: &Problem) -> Option<u32> {
    problem.is_invariant().then(|| first_stretch(problem))
}

/// Whether a job may have to merge stretches, in a kernel that has those.
pub fn is_stretched(problem: &Problem, stretch: Option<u32>) -> bool {
    stretch.is_some_and(|keys| problem.is_on_cache() || problem.max_lengths()[1] > keys)
}

pub fn check_block(block_k: u32, problem: &Problem) -> Result<()> {
    let is_legal = block_k == BLOCK_K || !problem.is_invariant();
    ensure!(is_legal, Unsupported, "an invariant call needs a block_k of {BLOCK_K}");
    Ok(())
}

/// A rectangular call as one on a cache, where it needs what only those kernels do in the invariant way: to split
/// keys, and to end them anywhere.
pub fn as_cache(problem: &Problem, target: &Target) -> Option<Problem> {
    if !problem.is_invariant() || problem.is_ragged() || problem.is_empty() {
        return None;
    }
    let pack = sharing_heads(problem);
    let tiles = problem.batch() * (problem.heads() / pack) * (problem.len_q() * pack).div_ceil(128);
    let wants_splits = keys_in_reach(problem) > first_stretch(problem)
        && (2 * tiles <= target.sm_count || is_decoding(problem));
    if problem.rules.key_lengths || !problem.options.can_shift_corner() || !problem.rules.differ_by_query() {
        return (problem.rules.key_lengths || wants_splits).then(|| problem.as_cache())?;
    }
    // On a cache each corner has kernels of its own, and a kind has only those of the bottom right.
    let is_from_bottom_right = problem.rules.bottom_right || problem.len_q() == problem.len_k();
    let corner = Some(Causal::BottomRight);
    let turned = |it: &mut Options| (it.causal, it.diagonal) = (it.causal.and(corner), corner);
    (wants_splits && is_from_bottom_right).then(|| problem.changed(turned).ok()?.as_cache())?
}

impl Arguments {
    /// For a forward kernel, which may have stretches.
    pub(super) fn stretches(&mut self, problem: &Problem, stretch: Option<u32>) {
        self.constants.push(("STRETCHED", is_stretched(problem, stretch).into()));
        self.constants.extend(stretch.map(|keys| ("STRETCH", keys.into())));
    }
}
