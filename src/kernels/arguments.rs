//! The constants and parameters that `templates/attention/` reads in every family.

use crate::{
    arch::Target,
    plan::{Constant, Kernel, Launch, Params, Role, Step, Value},
    problem::{Causal, Problem},
};

/// A kernel's constants and parameters, as they are gathered.
pub struct Arguments {
    pub constants: Vec<(&'static str, Constant)>,
    pub params: Vec<(&'static str, Value)>,
}

/// How a kernel cuts up the score matrix.
#[derive(Clone, Copy)]
pub struct Tiling {
    pub block_q: u32,
    pub block_k: u32,
    /// How many heads alternate in a tile's rows. They must share K and V.
    pub pack: u32,
}

impl Tiling {
    pub fn heads(&self, problem: &Problem) -> u32 {
        problem.heads() / self.pack
    }

    pub fn row_blocks(&self, problem: &Problem) -> u32 {
        (problem.len_q() * self.pack).div_ceil(self.block_q)
    }

    pub fn tiles(&self, problem: &Problem) -> u32 {
        problem.batch() * self.heads(problem) * self.row_blocks(problem)
    }
}

/// What a launch needs besides its arguments.
pub struct Geometry {
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: u32,
}

impl Arguments {
    pub fn new() -> Self {
        Self { constants: Vec::with_capacity(48), params: Vec::with_capacity(32) }
    }

    /// For `scoring.cuh`, but for the mask tensor. `section_bytes` is about how much of K and V the
    /// tiles in flight may span.
    pub fn for_attention(problem: &Problem, tiling: Tiling, section_bytes: u64) -> Self {
        let mut arguments = Self::new();
        arguments.rules(problem, tiling);
        arguments.scores(problem);
        arguments.output(problem);
        arguments.schedule(problem, tiling, section_bytes);
        arguments.params.extend([
            ("heads", Value::count(problem.heads())),
            ("group_k", Value::Divisor(problem.heads() / problem.k.sizes[1])),
            ("group_v", Value::Divisor(problem.heads() / problem.v.sizes[1])),
        ]);
        arguments
    }

    /// For `rules.cuh` and `blocks.cuh`.
    pub fn rules(&mut self, problem: &Problem, tiling: Tiling) {
        let rules = problem.rules;
        self.constants.extend([
            ("BLOCK_Q", tiling.block_q.into()),
            ("BLOCK_K", tiling.block_k.into()),
            ("BOUNDED_BEFORE", rules.keys_before().is_some().into()),
            ("BOUNDED_AFTER", rules.keys_after().is_some().into()),
            ("BOTTOM_RIGHT", (rules.causal == Some(Causal::BottomRight)).into()),
            ("KEY_LENGTHS", rules.key_lengths.into()),
        ]);
        self.params.extend([
            ("key_lengths", Value::Pointer(Role::KeyLengths.into())),
            ("len_q", Value::count(problem.len_q())),
            ("len_k", Value::count(problem.len_k())),
            ("keys_before", Value::count(rules.keys_before().unwrap_or(0))),
            ("keys_after", Value::count(rules.keys_after().unwrap_or(0))),
        ]);
    }

    /// For `output.cuh`.
    pub fn output(&mut self, problem: &Problem) {
        self.constants.extend([
            ("Element", problem.dtype().into()),
            ("HEAD_DIM_V", problem.head_dim_v().into()),
            ("OUT_ALIGNED", (problem.out.vector_bytes() >= 4 * problem.dtype().bytes()).into()),
        ]);
        self.params.extend([
            ("out", Value::tensor(Role::Out, &problem.out)),
            ("stats", Value::Pointer(Role::Stats.into())),
        ]);
    }

    fn scores(&mut self, problem: &Problem) {
        // The softmax folds the scale into its exponentials only if that keeps the order of
        // scores, and leaves minus infinity what it is.
        let prescale = problem.softcap.is_none() && !(1e-20..1e20).contains(&problem.scale);
        // A cap past 1e18 changes no score that a softmax can tell apart, and would overflow.
        let (prescale_by, gain) = match problem.softcap.map(|cap| cap.min(1e18)) {
            Some(cap) => (problem.scale / cap, cap),
            None if prescale => (problem.scale, 1.0),
            None => (1.0, problem.scale),
        };
        self.constants.extend([
            ("HEAD_DIM", problem.head_dim().into()),
            ("SOFTCAP", problem.softcap.is_some().into()),
            ("PRESCALE", prescale.into()),
        ]);
        self.params.extend([("prescale", Value::Float(prescale_by)), ("gain", Value::Float(gain))]);
    }

    fn schedule(&mut self, problem: &Problem, tiling: Tiling, section_bytes: u64) {
        let heads = problem.batch() * tiling.heads(problem);
        let batch_first = problem.mask.is_some_and(|mask| mask.strides[0] == 0 && mask.strides[1] != 0);
        let group = if batch_first { 1 } else { tiling.heads(problem) / problem.k.sizes[1] };
        let row_bytes = (problem.head_dim() + problem.head_dim_v()) * problem.k.dtype.bytes();
        let head_bytes = (u64::from(problem.len_k()) * u64::from(row_bytes)).max(1);
        let widest = ((section_bytes / head_bytes).max(1) * u64::from(group)).min(heads.into()) as u32;
        let section_heads = heads.div_ceil(heads.div_ceil(widest)).next_multiple_of(group);
        self.params.extend([
            ("tiles", Value::count(tiling.tiles(problem))),
            ("row_blocks", Value::Divisor(tiling.row_blocks(problem))),
            ("section_heads", Value::Divisor(section_heads)),
            ("lead_heads", Value::Divisor((heads - 1) % section_heads + 1)),
            ("batch_first", Value::Int(batch_first.into())),
            ("neighbours", Value::Divisor(if batch_first { problem.batch() } else { tiling.heads(problem) })),
        ]);
    }

    /// The launch of `templates/kernels/<name>.cu`.
    pub fn launch(self, name: &'static str, revision: u32, target: &Target, geometry: Geometry) -> Step {
        let Geometry { blocks, threads, shared_bytes } = geometry;
        let kernel =
            Kernel { name, revision, arch: target.arch, threads, shared_bytes, constants: self.constants };
        Step::Launch(Launch { kernel, blocks, params: Params(self.params) })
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

/// Every way to set one more knob, for building a search space.
pub fn vary<K: Copy, V: Copy>(space: &mut Vec<K>, values: &[V], set: impl Fn(&mut K, V)) {
    let with = |mut knobs: K, value| {
        set(&mut knobs, value);
        knobs
    };
    *space = space
        .iter()
        .flat_map(|&knobs| values.iter().map(move |&value| (knobs, value)))
        .map(|(k, v)| with(k, v))
        .collect();
}
