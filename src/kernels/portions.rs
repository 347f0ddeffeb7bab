//! Splits that follow the key lengths of a rectangular batch, as `templates/attention/portions.cuh` finds them.

use super::{
    arguments::{Arguments, Geometry, Tiling, keys_in_reach},
    splits::Partials,
};
use crate::{
    arch::Target,
    plan::{Program, Value},
    problem::Problem,
};

/// A split that may have more keys than this is slow beside the launch that merges portions. Set by judgement.
const MOST_KEYS_A_SPLIT: u32 = 512;
/// A batch that fills the GPU by itself has only so many shares for each SM.
const TEAMS_PER_SM: u32 = 8;

#[derive(Clone, Copy)]
pub struct Portions {
    /// With none, no sequence is split.
    shares: u32,
    /// The fewest in a portion: a block for each team.
    keys: u32,
    tiling: Tiling,
}

impl Portions {
    /// `splits` are those of a tile if all lengths are equal, and `teams` of them share a thread block.
    pub fn of(problem: &Problem, tiling: Tiling, [splits, teams]: [u32; 2], target: &Target) -> Option<Self> {
        let shares = match splits / teams {
            1 if problem.batch() == 1 || keys_in_reach(problem) / splits <= MOST_KEYS_A_SPLIT => 0,
            1 => {
                let tiles = tiling.tiles(problem) / problem.batch();
                problem.batch().min(TEAMS_PER_SM * target.sm_count / teams / tiles)
            }
            parts => problem.batch() * parts,
        };
        let portions =
            Self { shares: if shares > 1 { shares } else { 0 }, keys: teams * tiling.block_k, tiling };
        (problem.rules.key_lengths && !problem.is_ragged()).then_some(portions)
    }

    pub fn may_split(&self) -> bool {
        self.shares > 0
    }

    pub fn tiles(&self, problem: &Problem) -> u32 {
        self.tiling.tiles(problem) / problem.batch() * (self.shares + problem.batch())
    }

    pub fn partials(&self, problem: &Problem, columns: u32, program: &mut Program) -> Partials {
        Partials::with_room(2 * u64::from(self.shares) * rows_of_sequence(problem), columns, program)
    }

    pub fn attach(&self, problem: &Problem, arguments: &mut Arguments) {
        self.describe(problem, arguments);
        arguments.constants.push(("PORTIONS", true.into()));
        arguments.params.extend([
            ("row_blocks", Value::Divisor(self.tiling.row_blocks(problem))),
            ("job_heads", Value::Divisor(self.tiling.heads(problem))),
        ]);
    }

    fn describe(&self, problem: &Problem, arguments: &mut Arguments) {
        // A sequence that may be split reads all lengths, which should cost little beside its keys.
        let fewest = if self.may_split() { problem.batch().max(2 * self.keys) } else { i32::MAX as u32 };
        arguments.params.extend([
            ("batches", Value::count(problem.batch())),
            ("shares", Value::count(self.shares)),
            ("keys_in_reach", Value::count(keys_in_reach(problem))),
            ("fewest_split_keys", Value::count(fewest)),
            ("portion_keys", Value::Divisor(self.keys)),
        ]);
    }

    /// Adds the step, if there may be anything to merge.
    pub fn combine(&self, partials: &Partials, problem: &Problem, target: &Target, program: &mut Program) {
        const THREADS: u32 = 128;
        if !self.may_split() {
            return;
        }
        let mut arguments = partials.for_merging(problem);
        self.describe(problem, &mut arguments);
        arguments.constants.push(("KEY_LENGTHS", true.into()));
        let blocks = (rows_of_sequence(problem) as u32 * (partials.columns / 4)).div_ceil(THREADS);
        arguments.params.push(("blocks_a_slot", Value::Divisor(blocks)));
        let geometry =
            Geometry { blocks: blocks * self.shares, threads: THREADS, shared_bytes: 0, wants_l1: false };
        program.steps.push(arguments.launch("combine_portions", target, geometry));
    }
}

fn rows_of_sequence(problem: &Problem) -> u64 {
    problem.rows() / u64::from(problem.batch())
}
