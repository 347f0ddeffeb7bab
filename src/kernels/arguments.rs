//! The constants and parameters that `templates/attention/` reads in every family.

use crate::{
    plan::{Constant, Role, Value},
    problem::{Causal, Problem},
};

/// A kernel's constants and parameters, as they are gathered.
pub struct Arguments {
    pub constants: Vec<(&'static str, Constant)>,
    pub params: Vec<(&'static str, Value)>,
}

impl Arguments {
    /// For the mask rules, the treatment of scores and the row statistics.
    pub fn of(problem: &Problem) -> Self {
        let rules = problem.rules;
        // The softmax folds the scale into its exponentials only if that keeps the order of
        // scores, and leaves minus infinity what it is.
        let prescale = problem.softcap.is_none() && !(1e-20..1e20).contains(&problem.scale);
        let (prescale_by, gain) = match problem.softcap {
            Some(cap) => (problem.scale / cap, cap),
            None if prescale => (problem.scale, 1.0),
            None => (1.0, problem.scale),
        };
        let mut arguments = Self { constants: Vec::with_capacity(48), params: Vec::with_capacity(32) };
        arguments.constants.extend([
            ("Element", problem.dtype().into()),
            ("BOUNDED_BEFORE", rules.keys_before().is_some().into()),
            ("BOUNDED_AFTER", rules.keys_after().is_some().into()),
            ("BOTTOM_RIGHT", (rules.causal == Some(Causal::BottomRight)).into()),
            ("KEY_LENGTHS", rules.key_lengths.into()),
            ("SOFTCAP", problem.softcap.is_some().into()),
            ("PRESCALE", prescale.into()),
        ]);
        arguments.params.extend([
            ("stats", Value::Pointer(Role::Stats.into())),
            ("key_lengths", Value::Pointer(Role::KeyLengths.into())),
            ("len_q", Value::count(problem.len_q())),
            ("len_k", Value::count(problem.len_k())),
            ("keys_before", Value::count(rules.keys_before().unwrap_or(0))),
            ("keys_after", Value::count(rules.keys_after().unwrap_or(0))),
            ("prescale", Value::Float(prescale_by)),
            ("gain", Value::Float(gain)),
            ("heads", Value::Divisor(problem.heads())),
            ("group_k", Value::Divisor(problem.heads() / problem.k.sizes[1])),
            ("group_v", Value::Divisor(problem.heads() / problem.v.sizes[1])),
        ]);
        arguments
    }

    /// For `schedule.cuh`: tiles of `block_q` rows, in sections whose K and V take about
    /// `section_bytes`. Returns the number of tiles.
    pub fn schedule(&mut self, problem: &Problem, block_q: u32, section_bytes: u64) -> u32 {
        let heads = problem.batch() * problem.heads();
        let row_blocks = problem.len_q().div_ceil(block_q);
        let row_bytes = (problem.head_dim() + problem.head_dim_v()) * problem.k.dtype.bytes();
        let head_bytes = (u64::from(problem.len_k()) * u64::from(row_bytes)).max(1);
        let group = u64::from(problem.heads() / problem.k.sizes[1]);
        let widest = ((section_bytes / head_bytes).max(1) * group).min(heads.into()) as u32;
        let section_heads = heads.div_ceil(heads.div_ceil(widest)).next_multiple_of(group as u32);
        self.constants.push(("BLOCK_Q", block_q.into()));
        self.params.extend([
            ("tiles", Value::count(heads * row_blocks)),
            ("row_blocks", Value::Divisor(row_blocks)),
            ("section_heads", Value::Divisor(section_heads)),
            ("lead_heads", Value::Divisor((heads - 1) % section_heads + 1)),
        ]);
        heads * row_blocks
    }
}

/// Hands out parts of a block's shared memory.
#[derive(Default)]
pub struct SharedMemory {
    pub bytes: u32,
}

impl SharedMemory {
    /// The offset of `bytes` more.
    pub fn take(&mut self, bytes: u32) -> Constant {
        self.bytes += bytes;
        (self.bytes - bytes).into()
    }
}
