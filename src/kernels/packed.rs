//! The steps around a kernel on a packed batch: listing its jobs on the device, and filling what no job writes.

use std::ops::RangeInclusive;

use super::arguments::{Arguments, Geometry, Sections, Tiling, group};
use crate::{
    arch::Target,
    error::{Result, ensure},
    plan::{Address, Program, Value},
    problem::{OPEN, Operand, Problem},
};

/// The sizes of `Job`, `Ordered` and `Census` in `templates/attention/`.
pub const JOB_BYTES: u32 = 32;
const ORDERED_BYTES: u64 = 16;
const CENSUS_BYTES: u64 = 16;

/// The sequences that a kernel takes, by the longer of their queries and keys.
pub type Lengths = RangeInclusive<u32>;
pub const ANY_LENGTH: Lengths = 0..=OPEN;

/// The values of the knob `short_len`, up to which sequences are left to warp products.
pub const SHORT_LENS: &[u32] = &[0, 32, 64, 96, 128];

/// What the warpgroup kernel takes, and the warp kernel if it takes any.
pub fn divided(problem: &Problem, short_len: u32) -> (Lengths, Option<Lengths>) {
    match problem.is_packed() && short_len > 0 {
        true => (short_len + 1..=OPEN, Some(0..=short_len)),
        false => (ANY_LENGTH, None),
    }
}

/// The rule of thumb for `short_len`. It goes by the mean length, as a stated maximum may be far too large.
pub fn usual_short_len(problem: &Problem) -> u32 {
    if problem.is_packed()
        && !problem.is_on_cache()
        && problem.mean_lengths().iter().all(|&length| length <= 64)
    {
        64
    } else {
        0
    }
}

/// The values of `short_len` that are worth timing.
pub fn short_len_choices(problem: &Problem) -> &'static [u32] {
    match problem.mean_lengths().into_iter().max() {
        Some(..=256) if problem.is_packed() => SHORT_LENS,
        _ => &[0],
    }
}

/// How a kernel wants its jobs.
pub struct Request {
    pub tiling: Tiling,
    pub lengths: Lengths,
    /// About how much memory the blocks of a sequence's jobs in flight may span.
    pub section_bytes: u64,
    /// Where long tiles may be split.
    pub splitting: Option<Splitting>,
}

#[derive(Clone, Copy)]
pub struct Splitting {
    /// How many jobs keep the GPU busy.
    pub slots: u32,
    /// A job of up to this many is not split.
    pub fewest_steps: u32,
    /// Of any tile.
    pub most_steps: u64,
}

/// A list of jobs in the workspace.
#[derive(Clone, Copy)]
pub struct Listed {
    /// The most that any offsets give.
    pub most_jobs: u32,
    /// Starts at zero.
    pub counter: Address,
    pub census: Address,
    /// Those of split tiles, by their parts.
    pub split_jobs: Address,
    list: Address,
}

/// The tiles of a forward kernel: listed on the device for a packed batch, or else computed from their indices.
pub struct Jobs {
    /// The most that there can be.
    pub tiles: u32,
    pub listed: Option<Listed>,
    tiling: Tiling,
    sections: Sections,
}

impl Jobs {
    /// Adds the steps that make the list, if there is one.
    pub fn new(
        problem: &Problem,
        tiling: Tiling,
        lengths: Lengths,
        sections: Sections,
        target: &Target,
        program: &mut Program,
    ) -> Result<Self> {
        let request = Request { tiling, lengths, section_bytes: sections.bytes, splitting: None };
        let listed = problem.is_packed().then(|| request.list(problem, target, program)).transpose()?;
        let tiles = listed.map_or_else(|| tiling.tiles(problem), |it| it.most_jobs);
        Ok(Self { tiles, listed, tiling, sections })
    }

    /// For `schedule.cuh`.
    pub fn attach(&self, problem: &Problem, arguments: &mut Arguments) {
        match self.listed {
            Some(listed) => listed.attach(arguments),
            None => arguments.schedule(problem, self.tiling, self.sections),
        }
    }
}

impl Request {
    /// Adds the steps that make the list.
    pub fn list(&self, problem: &Problem, target: &Target, program: &mut Program) -> Result<Listed> {
        const ORDERING_THREADS: u32 = 1024;
        const LISTING_THREADS: u32 = 256;
        let most_parts = self.most_parts(problem);
        let most_jobs =
            self.most_tiles(problem) * u64::from(self.tiling.heads(problem)) + u64::from(most_parts);
        ensure!(
            most_jobs < 1 << 27,
            Unsupported,
            "it may have {most_jobs} tiles, and the most is 2^27; split the batch"
        );
        let most_jobs = most_jobs.max(1) as u32;
        let order = program.reserve(ORDERED_BYTES * u64::from(problem.sequences()));
        let listed = Listed {
            most_jobs,
            counter: program.reserve(4),
            census: program.reserve(CENSUS_BYTES),
            split_jobs: program.reserve(u64::from(JOB_BYTES * most_parts)),
            list: program.reserve(u64::from(JOB_BYTES) * u64::from(most_jobs)),
        };
        let geometry = |blocks, threads| Geometry { blocks, threads, shared_bytes: 1024, wants_l1: false };

        let mut ordering = self.costs(problem, order, listed.census);
        let [max_len_q, max_len_k] = problem.max_lengths();
        let (slots, fewest_steps) = self.splitting.map_or((1, 1), |it| (it.slots, it.fewest_steps));
        ordering.params.extend([
            ("max_len_q", Value::count(max_len_q)),
            ("max_len_k", Value::count(max_len_k)),
            ("most_parts", Value::count(most_parts)),
            ("job_share", Value::Float((slots as f32).recip())),
            ("fewest_steps", Value::Float(fewest_steps as f32)),
            ("counter", Value::Pointer(listed.counter)),
        ]);
        program.steps.push(ordering.launch("order_sequences", target, geometry(1, ORDERING_THREADS)));

        let mut listing = self.costs(problem, order, listed.census);
        let (column_bytes, sharing) = self.tiling.column_bytes(problem);
        listing.params.extend([
            (
                "section_columns",
                Value::count((self.section_bytes / column_bytes.max(1)).min(OPEN.into()) as u32),
            ),
            ("sharing", Value::count(sharing.max(1))),
            ("split_jobs", Value::Pointer(listed.split_jobs)),
            ("list", Value::Pointer(listed.list)),
        ]);
        let blocks = most_jobs.div_ceil(LISTING_THREADS);
        program.steps.push(listing.launch("list_jobs", target, geometry(blocks, LISTING_THREADS)));
        Ok(listed)
    }

    /// How many jobs of split tiles the workspace has room for. A job numbers its part in 15 bits.
    pub fn most_parts(&self, problem: &Problem) -> u32 {
        let Some(Splitting { slots, fewest_steps, most_steps }) = self.splitting else { return 0 };
        let tiles = self.most_tiles(problem) * u64::from(self.tiling.heads(problem));
        let of_all_tiles = tiles.saturating_mul(most_steps / u64::from(fewest_steps) + 1);
        of_all_tiles.min((4 * slots).min(1 << 14).into()) as u32
    }

    /// Of one head. Each sequence that has rows wastes less than a tile.
    fn most_tiles(&self, problem: &Problem) -> u64 {
        let axis = usize::from(self.tiling.is_by_keys());
        let [rows, longest] = [[problem.len_q(), problem.len_k()], problem.max_lengths()].map(|it| it[axis]);
        let (sequences, pack) = (u64::from(problem.sequences().min(rows)), u64::from(self.tiling.pack));
        let tile = u64::from(self.tiling.tile_rows());
        let of_longest = (u64::from(longest.min(*self.lengths.end())) * pack).div_ceil(tile);
        (u64::from(rows) * pack / tile + sequences).min(sequences * of_longest)
    }

    /// For `costs.cuh`.
    fn costs(&self, problem: &Problem, order: Address, census: Address) -> Arguments {
        let (tiling, rules) = (self.tiling, problem.rules);
        let [before, after] = [rules.keys_before(), rules.keys_after()].map(|keys| keys.unwrap_or(OPEN));
        let (reach_down, reach_up) = if tiling.is_by_keys() { (after, before) } else { (before, after) };
        let mut arguments = of_batch(problem, census);
        arguments.params.extend([
            ("order", Value::Pointer(order)),
            ("by_keys", Value::Int(tiling.is_by_keys().into())),
            ("tile_rows", Value::Divisor(tiling.tile_rows())),
            ("block_columns", Value::Divisor(tiling.block_columns())),
            ("pack", Value::Divisor(tiling.pack)),
            ("job_heads", Value::count(tiling.heads(problem))),
            ("walks", Value::Float(tiling.key_heads.map_or(1, |heads| group(problem, heads)) as f32)),
            ("bottom_right", Value::Int(rules.bottom_right.into())),
            ("reach_down", Value::count(reach_down)),
            ("reach_up", Value::count(reach_up)),
            ("shortest", Value::count(*self.lengths.start())),
            ("longest", Value::count(*self.lengths.end())),
        ]);
        arguments
    }
}

/// For `job.cuh`, in a kernel that computes no scores.
pub fn of_batch(problem: &Problem, census: Address) -> Arguments {
    let mut arguments = Arguments::new();
    arguments.sequences(problem);
    arguments.params.push(("census", Value::Pointer(census)));
    arguments
}

impl Listed {
    /// For `schedule.cuh`.
    pub fn attach(&self, arguments: &mut Arguments) {
        arguments.params.extend([
            ("tiles", Value::count(self.most_jobs)),
            ("census", Value::Pointer(self.census)),
            ("list", Value::Pointer(self.list)),
        ]);
    }

    /// Adds the last step of the call.
    pub fn fill_gaps(&self, problem: &Problem, target: &Target, program: &mut Program) {
        let backward = problem.is_backward();
        let tensor = |operand| Value::tensor(operand, &problem.tensor(operand));
        let (by_rows, by_heads): (&[Operand], _) = match backward {
            true => (&[Operand::QGrad, Operand::KGrad, Operand::VGrad], Operand::SinksGrad),
            false => (&[Operand::Out], Operand::MaxScores),
        };
        let mut arguments = of_batch(problem, self.census);
        arguments.constants.extend([
            ("Element", problem.dtype().into()),
            ("BACKWARD", backward.into()),
            ("ALIGNED", by_rows.iter().all(|&it| problem.tensor(it).has_aligned_fours()).into()),
        ]);
        let head_results = problem.layout(by_heads).map_or(0, |layout| layout.span_bytes() / 4);
        arguments.params.extend([
            ("of_queries", tensor(by_rows[0])),
            ("heads", Value::count(problem.heads())),
            ("query_width", Value::count(problem.tensor(by_rows[0]).sizes[3])),
            ("head_results", Value::Pointer(by_heads.into())),
            ("head_result_count", Value::count(head_results as u32)),
        ]);
        if backward {
            arguments.params.extend([
                ("k_grad", tensor(Operand::KGrad)),
                ("v_grad", tensor(Operand::VGrad)),
                ("heads_k", Value::count(problem.k.sizes[1])),
                ("heads_v", Value::count(problem.v.sizes[1])),
                ("value_width", Value::count(problem.head_dim_v())),
            ]);
        } else {
            arguments
                .params
                .extend([Operand::Stats, Operand::Lse].map(|it| (it.name(), Value::Pointer(it.into()))));
        }
        let geometry =
            Geometry { blocks: 2 * target.sm_count, threads: 256, shared_bytes: 0, wants_l1: false };
        program.steps.push(arguments.launch("fill_gaps", target, geometry));
    }
}
