//! Which of the family's configs to try, and which to use untried.

use super::{BLOCK_KS, Knobs, can_share_bias};
use crate::{
    arch::Target,
    kernels::{arguments::vary, mask},
    problem::{DType, Layout, Problem},
};

pub fn rule_of_thumb(problem: &Problem, target: &Target) -> Knobs {
    let widest = problem.head_dim().max(problem.head_dim_v());
    let tiles = |block_q| problem.batch() * problem.heads() * problem.len_q().div_ceil(block_q);
    let uneven = problem.rules.keys_after().is_some() || problem.rules.key_lengths || problem.mask.is_some();
    let narrow = Knobs {
        block_q: 128,
        block_k: 128,
        stages: 2,
        q_stages: 1,
        q_regs: true,
        o_shared: true,
        pingpong: true,
        chain: false,
        skip_max: true,
        dynamic: uneven,
        section_mib: 16,
        scan: mask::scan_pays(problem),
        bias_shared: false,
    };
    // Three consumers have no registers to spare for a mask's values.
    let only_bits = |mask: Layout| mask.dtype == DType::Bool && narrow.scan && !problem.rules.key_lengths;
    let reads_values = problem.mask.is_some_and(|mask| !only_bits(mask));
    let mut knobs = match widest {
        ..=64 if !reads_values && problem.len_q() > 1024 && tiles(192) > target.sm_count => {
            Knobs { block_q: 192, q_stages: 2, q_regs: false, ..narrow }
        }
        ..=128 if problem.mask.is_some() => Knobs { q_stages: 2, q_regs: false, ..narrow },
        ..=128 => narrow,
        _ => Knobs { block_k: 64, q_regs: false, o_shared: false, ..narrow },
    };
    if problem.len_q() <= 64 || 2 * tiles(128) <= target.sm_count {
        knobs = Knobs { block_q: 64, pingpong: false, ..knobs };
    }
    knobs
}

pub fn space(problem: &Problem, target: &Target) -> Vec<Knobs> {
    let base = rule_of_thumb(problem, target);
    let widest = problem.head_dim().max(problem.head_dim_v());
    let mut space = vec![base];
    let heights: &[u32] = match widest {
        ..=64 => &[128, 192, 256],
        ..=128 => &[128, 192],
        _ => &[128],
    };
    vary(&mut space, heights, |knobs, value| knobs.block_q = value);
    space.retain(|knobs| knobs.block_q < problem.len_q() + 64);
    space.push(base);
    space = space.into_iter().flat_map(|knobs| widths(problem, knobs)).collect();
    if mask::can_scan(problem) && !problem.mask.is_some_and(|mask| mask.dtype == DType::Bool) {
        vary(&mut space, &[false, true], |knobs, value| knobs.scan = value);
    }
    if can_share_bias(problem) {
        vary(&mut space, &[false, true], |knobs, value| knobs.bias_shared = value);
    }
    vary(&mut space, &[(true, 1), (false, 2), (false, 1)], |knobs, q| (knobs.q_regs, knobs.q_stages) = q);
    // One slot that is read to the end is only for where nothing else fits.
    space.retain(|knobs| {
        knobs.q_regs || knobs.q_stages > 1 || Knobs { q_stages: 2, ..*knobs }.check(problem).is_err()
    });
    for knobs in &mut space {
        knobs.o_shared = Knobs { o_shared: true, ..*knobs }.check(problem).is_ok();
    }
    vary(&mut space, &[2, 3], |knobs, value| knobs.stages = value);
    vary(&mut space, &[false, true], |knobs, value| knobs.pingpong = value);
    vary(&mut space, &[false, true], |knobs, value| knobs.chain = value);
    vary(&mut space, &[false, true], |knobs, value| knobs.skip_max = value);
    space
}

/// The blocks worth trying under a tile: the usual widths, and those that waste fewer keys.
fn widths(problem: &Problem, knobs: Knobs) -> Vec<Knobs> {
    let lean = Knobs { q_regs: false, o_shared: false, ..knobs };
    let fitting =
        BLOCK_KS.iter().copied().filter(|&block_k| Knobs { block_k, ..lean }.check(problem).is_ok());
    let fitting: Vec<u32> = fitting.collect();
    let usual = [128, 64].into_iter().find(|width| fitting.contains(width));
    // A block costs about as much as 16 more keys.
    let cost = |block_k: &u32| problem.len_k().div_ceil(*block_k) * (block_k + 16);
    let thrifty = fitting.iter().copied().min_by_key(cost).filter(|_| problem.mask.is_none());
    usual.into_iter().chain(thrifty).map(|block_k| Knobs { block_k, ..knobs }).collect()
}
