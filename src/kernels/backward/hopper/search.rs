//! Which of the family's configs to try, which to use untried, and about how long they take.

use super::{Kernel, Knobs, TILE_ROWS, allows_one_pass};
use crate::{
    arch::Target,
    kernels::{
        arguments::vary,
        backward::{
            estimate::{self, Dq, PassCost},
            pass::fewest_steps_choices,
        },
        estimate::{Load, Walks},
        mask,
        packed::{self, ANY_LENGTH},
    },
    problem::Problem,
};

const START_US: f32 = 0.5;
// For each column of a block: its scores, what dropout or a mask adds, and each unit of a product's depth or width.
const SCORE_US: f32 = 4.1e-3;
const DRAW_US: f32 = 9.5e-3;
const PRODUCT_US: f32 = 3.5e-5;
const DQ_US: f32 = 8.9e-5;
const STEP_US: f32 = 0.1;
const JOB_US: f32 = 1.5;
/// For each column of a tile's results, and how much more its fp32 parts take.
const RESULT_US: f32 = 4.2e-3;
const PARTS_FACTOR: f32 = 1.7;

pub fn rule_of_thumb(problem: &Problem, target: &Target) -> Knobs {
    let [usual, separate] = [allows_one_pass(problem), false].map(|it| usual_knobs(problem, target, it));
    let time = |knobs: &Knobs| microseconds(knobs, problem, target);
    // A second kernel for the passes must earn its compile.
    let separates = estimate::covers(problem) && time(&separate) < 0.95 * time(&usual);
    if separates { separate } else { usual }
}

fn usual_knobs(problem: &Problem, target: &Target, one_pass: bool) -> Knobs {
    let narrow = problem.head_dim() <= 64;
    let plain = problem.mask.is_none() && problem.dropout() == 0.0 && problem.functions.is_none();
    // Fewer sums stay in L2 anyway.
    let late_clear = one_pass && problem.rows() * u64::from(problem.head_dim()) >= 1 << 22;
    Knobs {
        one_pass,
        block_columns: if plain || one_pass { 128 } else { 64 },
        late_dq: one_pass && narrow,
        late_send: one_pass && (narrow || !late_clear && problem.dropout() == 0.0),
        late_clear,
        early_stats: if plain && !narrow { 4 } else { 0 },
        hold: !one_pass,
        section_mib: 8,
        scan: mask::scan_pays(problem),
        short_len: packed::usual_short_len(problem),
        fewest_steps: fewest_steps_choices(problem, TILE_ROWS, target)[0],
    }
}

pub fn space(problem: &Problem, target: &Target) -> Vec<Knobs> {
    let usual = usual_knobs(problem, target, allows_one_pass(problem));
    let mut space =
        vec![Knobs { one_pass: false, late_dq: false, late_send: false, late_clear: false, ..usual }];
    if problem.widest_head_dim() <= 128 {
        vary(&mut space, &[128, 64], |knobs, value| knobs.block_columns = value);
    }
    // Separate passes do two fifths more products, so they win only where preparing dQ's sums rules.
    if !usual.one_pass {
        vary(&mut space, &[true, false], |knobs, value| knobs.hold = value);
        vary(&mut space, &[0, 4], |knobs, value| knobs.early_stats = value);
    } else {
        let mut fused = vec![usual];
        let orders = [(false, false), (false, true), (true, true)];
        vary(&mut fused, &orders, |knobs, it| (knobs.late_dq, knobs.late_send) = it);
        // A block of 128 queries leaves no registers for early statistics.
        if problem.head_dim() > 64 {
            vary(&mut fused, &[0, 4], |knobs, value| knobs.early_stats = value);
        }
        vary(&mut fused, &[false, usual.late_clear], |knobs, value| knobs.late_clear = value);
        space.iter_mut().for_each(|knobs| knobs.hold = true);
        space.extend(fused);
    }
    if problem.rules.keys_after().is_some() || problem.mask.is_some() {
        vary(&mut space, &[2, 8, 32], |knobs, value| knobs.section_mib = value);
    }
    vary(&mut space, mask::scan_choices(problem), |knobs, value| knobs.scan = value);
    let mut others = vec![usual];
    vary(&mut others, packed::short_len_choices(problem), |knobs, value| knobs.short_len = value);
    vary(&mut others, fewest_steps_choices(problem, TILE_ROWS, target), |knobs, value| {
        knobs.fewest_steps = value
    });
    space.into_iter().chain(others).collect()
}

pub fn microseconds(knobs: &Knobs, problem: &Problem, target: &Target) -> f32 {
    let [qk, v] = [problem.head_dim(), problem.head_dim_v()].map(|dim| dim.next_multiple_of(16) as f32);
    let score_us = SCORE_US + f32::from(problem.dropout() > 0.0 || problem.mask.is_some()) * DRAW_US;
    let cost = |kernel: &Kernel| {
        let (pass, deal) = (kernel.pass, knobs.deal(kernel, &ANY_LENGTH, problem, target));
        let splits = deal.splits(problem);
        let walks = Walks::of(problem, deal.tiling, splits);
        let [dqk, dv, dq] = [pass.makes_dqk(), pass.makes_dv(), kernel.adds_dq].map(f32::from);
        let results = dqk * qk + dv * v;
        let column_us = score_us + PRODUCT_US * (qk + dqk * v + results) + dq * DQ_US * qk;
        let step_us = STEP_US + column_us * kernel.columns as f32;
        let ends_us = JOB_US + RESULT_US * results * if splits > 1 { PARTS_FACTOR } else { 1.0 };
        let [mean, longest] = [walks.mean, walks.longest].map(|steps| ends_us + step_us * steps);
        PassCost { pass, splits, load: Load::of(walks, target, mean, longest) }
    };
    let dq = if knobs.one_pass { Dq::Summed { is_cleared_late: knobs.late_clear } } else { Dq::OwnPass };
    START_US + estimate::microseconds(problem, &Vec::from_iter(knobs.kernels(problem).iter().map(cost)), dq)
}
