//! The family's 8-bit products: their stretches, and the configs that suit them.

use super::{Knobs, estimate, search::plain_knobs};
use crate::{
    arch::Target,
    error::{Result, ensure},
    kernels::arguments::vary,
    problem::Problem,
};

/// The keys after which sums leave the products' accumulator. It drops the bits of a term that lie 14 below the sum's first,
/// which takes about 1% off the sum of so many terms of one sign. It bounds the error, so it is no knob.
/// Every block_k divides it.
pub const STRETCH: u32 = 1152;

pub fn check(knobs: &Knobs, problem: &Problem) -> Result<()> {
    ensure!(
        [64, 96, 128].contains(&knobs.block_k),
        Unsupported,
        "8-bit products need a block_k of 64, 96 or 128"
    );
    ensure!(
        knobs.short_len == 0 && !knobs.bias_shared,
        Unsupported,
        "8-bit products need a short_len of 0, and no bias_shared"
    );
    ensure!(
        !problem.is_on_cache() || knobs.cache_producer(problem).warps() == 1,
        Unsupported,
        "8-bit products need pages that TMA takes"
    );
    Ok(())
}

/// Each height that fits, with its widths.
fn tiles(problem: &Problem) -> Vec<Knobs> {
    let sizes: &[(u32, u32)] = match problem.widest_head_dim() {
        ..=64 => &[(64, 128), (128, 128), (192, 128), (256, 64)],
        65..=128 => &[(64, 128), (128, 128), (192, 64), (192, 96)],
        _ => &[(64, 64), (128, 64)],
    };
    // A taller tile has no registers to spare for a mask's values or a function's.
    let is_plain = problem.mask.is_none() && problem.functions.is_none();
    let sizes = sizes.iter().filter(|(block_q, _)| is_plain || *block_q <= 128);
    let usual = sizes.filter_map(|&(block_q, block_k)| {
        let plain = plain_knobs(problem, block_q, block_k);
        // The products are so short that consumers lose more by waiting for their turn than they gain.
        let knobs =
            Knobs { stages: 3, short_len: 0, pingpong: false, chain: plain.chain && block_q <= 128, ..plain };
        let lean = Knobs { stages: 2, q_stages: 1, chain: false, ..knobs };
        let first = match problem.widest_head_dim() {
            ..=128 if block_k == 96 => Knobs { stages: 2, ..knobs },
            ..=128 => knobs,
            _ => Knobs { stages: 3, q_regs: true, ..lean },
        };
        [first, lean, Knobs { o_shared: false, ..lean }].into_iter().find(|it| it.check(problem).is_ok())
    });
    usual.collect()
}

pub fn rule_of_thumb(problem: &Problem, target: &Target) -> Knobs {
    let typical = problem.typical();
    let fastest =
        tiles(problem).into_iter().min_by_key(|it| estimate::microseconds(it, &typical, target).to_bits());
    fastest.expect("64 rows fit every head dim")
}

pub fn space(problem: &Problem, target: &Target) -> Vec<Knobs> {
    let usual = rule_of_thumb(problem, target);
    let mut space = tiles(problem);
    space.retain(|it| it.block_q == usual.block_q || it.block_q.min(usual.block_q) > 64);
    vary(&mut space, &[(false, 1), (false, 2), (true, 1)], |knobs, it| (knobs.q_regs, knobs.q_stages) = it);
    vary(&mut space, &[2, 3], |knobs, value| knobs.stages = value);
    vary(&mut space, &[false, true], |knobs, value| knobs.chain = value);
    // These hardly bear on the others, so they are tried on the rule of thumb's.
    space.extend([
        Knobs { pingpong: usual.block_q > 64, ..usual },
        Knobs { dynamic: !usual.dynamic, ..usual },
    ]);
    space
}
