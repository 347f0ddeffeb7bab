//! The steps around a kernel on a cache: listing its spans on the device, and merging those that were split.
//!
//! A schedule depends on no config, and its layout only on the sequences, the heads and the GPU. So one serves
//! every layer, and can be made by a caller who knows little else of the call.

use std::hash::BuildHasher;

use super::{
    arguments::{Arguments, Geometry, Tiling, group},
    invariant::LEAST_STRETCH,
};
use crate::{
    arch::Target,
    error::{Result, ensure},
    plan::{Address, Program, Value},
    problem::{OPEN, Operand, Problem},
};

/// Of a span in the long list.
const SPAN_QUERIES: u32 = 128;
/// The height of a usual tile in the short list and in the long one. A short sequence has at most one, unless a
/// single query is taller.
const USUAL_ROWS: [u32; 2] = [64, 128];
/// Keys are split until each SM has about this many jobs of each list, unless fewer whole waves of jobs are even enough.
const JOBS_PER_SM: [u32; 2] = [2, 1];
/// Of the short list beside a long one, where those jobs even out the others.
const MIXED_JOBS_PER_SM: u32 = 4;
/// The further jobs that an invariant call may have, as most of its splits are one stretch.
const STRETCHES_PER_SM: u32 = 16;
/// For whole waves, eight shares are tried, from an even one up in steps of so much.
const WAVE_GROWTH: f32 = 0.05;
/// The sizes of `Span` and `Tally` in `templates/attention/spans.cuh`.
const SPAN_BYTES: u64 = 16;
const TALLY_BYTES: u64 = 32;

/// What any lengths within a problem's sizes may need.
struct Limits {
    group: u32,
    short_queries: u32,
    slots: [u32; 2],
    /// For spans, in each list.
    room: [u64; 2],
    /// The most that the short list has, of its room. Its layout does not depend on the most queries.
    short_spans: u64,
    /// Queries whose keys are split.
    merged: u32,
    /// Rows of partial results.
    parts: u32,
    /// The partial results and further spans that an invariant call has room for, whatever its queries.
    budgets: Option<[u32; 2]>,
}

impl Limits {
    fn of(problem: &Problem, target: &Target) -> Self {
        let heads_kv = problem.heads_kv().max(1);
        let group = group(problem, heads_kv).max(1);
        let (short_queries, [longest, _]) = ((USUAL_ROWS[0] / group).max(1), problem.max_lengths());
        let slots = [MIXED_JOBS_PER_SM, JOBS_PER_SM[1]].map(|jobs| jobs * target.sm_count);
        // Each split but a sequence's first has an even share to itself.
        let stretches = u32::from(problem.is_invariant()) * STRETCHES_PER_SM * target.sm_count / heads_kv;
        let [short_splits, long_splits] = slots.map(|slots| u64::from(slots / heads_kv + 1 + stretches));
        let (sequences, rows) =
            (u64::from(problem.sequences()), u64::from(problem.batch()) * u64::from(problem.len_q()));
        let queries = rows.min(sequences * u64::from(longest));
        let long_sequences = sequences.min(queries / u64::from(short_queries + 1));
        let long_spans = queries / u64::from(SPAN_QUERIES) + long_sequences + long_splits;
        let has_long = longest > short_queries;
        let used = if has_long { slots } else { JOBS_PER_SM.map(|jobs| jobs * target.sm_count) };
        let rows = |list: usize| used[list] * USUAL_ROWS[list].min(longest.saturating_mul(group));
        // Keys are first split at 1.3 shares, so no job is less than 0.65 of one.
        let parts = |rows: u32| rows * 8 / 5 + 1;
        let tallest = slots[0] * USUAL_ROWS[0] + slots[1] * USUAL_ROWS[1];
        let parts_of_stretches = match problem.options.schedule {
            true => u64::MAX,
            false => problem.rows() * u64::from(problem.len_k().max(longest) / LEAST_STRETCH + 2),
        };
        Self {
            group,
            short_queries,
            slots,
            room: [sequences + short_splits, if has_long { long_spans } else { 0 }],
            short_spans: sequences + u64::from(used[0] / heads_kv + 1 + stretches),
            merged: tallest / problem.heads().max(1),
            parts: match problem.is_invariant() {
                true => parts_of_stretches.min(parts(tallest).into()) as u32,
                false => parts(rows(0) + if has_long { rows(1) } else { 0 }),
            },
            budgets: problem.is_invariant().then_some([parts(tallest), stretches]),
        }
    }

    /// Where the counter, each sequence's queries, the merged queries and the two lists start, and then the end.
    /// The long list comes last, as its size depends on more.
    fn offsets(&self, problem: &Problem) -> [u64; 6] {
        let planned = (4 * u64::from(problem.sequences())).next_multiple_of(16);
        let [merged, short, long] =
            [self.merged.into(), self.room[0], self.room[1]].map(|it| SPAN_BYTES * it);
        let mut end = 0;
        [TALLY_BYTES, 16, planned, merged, short, long].map(|bytes| {
            end += bytes;
            end
        })
    }
}

/// A call's schedule, and the partial results of its splits.
pub struct Schedule<'a> {
    problem: &'a Problem,
    target: &'a Target,
    limits: Limits,
    at: Address,
    partials: [Address; 2],
    counter: Address,
}

/// The steps that leave a schedule as their whole workspace.
pub fn schedule_program(problem: &Problem, target: &Target) -> Result<Program> {
    ensure!(problem.is_on_cache(), Invalid, "the problem has no cache; declare one in the builder");
    let mut program = Program::default();
    Schedule::unlisted(problem, target, Operand::Workspace.into())?.list(&mut program);
    Ok(program)
}

/// The same for every config, so that the workspace is too.
fn part_columns(problem: &Problem) -> u32 {
    problem.head_dim_v().max(1).next_multiple_of(64)
}

impl<'a> Schedule<'a> {
    /// Adds the step that lists the spans, unless the caller has.
    pub fn new(problem: &'a Problem, target: &'a Target, program: &mut Program) -> Result<Self> {
        let mut schedule = Self::unlisted(problem, target, Operand::Schedule.into())?;
        if problem.options.schedule {
            (program.schedule_bytes, schedule.counter) = (schedule.bytes(), program.reserve(4));
        } else {
            schedule.list(program);
        }
        let parts = u64::from(schedule.limits.parts);
        let stats_bytes = if problem.is_invariant() { 16 } else { 8 };
        schedule.partials =
            [4 * u64::from(part_columns(problem)), stats_bytes].map(|bytes| program.reserve(parts * bytes));
        Ok(schedule)
    }

    fn unlisted(problem: &'a Problem, target: &'a Target, at: Address) -> Result<Self> {
        let limits = Limits::of(problem, target);
        let spans = limits.room[0] + limits.room[1];
        ensure!(
            spans < 1 << 27,
            Unsupported,
            "it may have {spans} spans, and the most is 2^27; split the batch"
        );
        Ok(Self { problem, target, limits, at, partials: [at; 2], counter: at })
    }

    fn bytes(&self) -> u64 {
        self.limits.offsets(self.problem)[5]
    }

    fn part(&self, index: usize) -> Address {
        Address { offset: self.at.offset + self.limits.offsets(self.problem)[index], ..self.at }
    }

    fn list(&mut self, program: &mut Program) {
        self.at = program.reserve(self.bytes());
        self.counter = self.part(0);
        let (problem, limits) = (self.problem, &self.limits);
        let reach = problem.rules.band();
        let mut arguments = Arguments::new();
        arguments.sequences(problem);
        self.describe(&mut arguments);
        arguments.constants.extend([
            ("SPAN_QUERIES", SPAN_QUERIES.into()),
            ("SHORT_JOBS", JOBS_PER_SM[0].into()),
            ("LONG_JOBS", JOBS_PER_SM[1].into()),
            ("MIXED_JOBS", MIXED_JOBS_PER_SM.into()),
            ("SHORT_ROWS", USUAL_ROWS[0].into()),
            ("LONG_ROWS", USUAL_ROWS[1].into()),
        ]);
        arguments.params.extend([
            ("wave_growth", Value::Float(WAVE_GROWTH)),
            ("waves_a_tile", Value::Float(self.heads_kv() / self.target.sm_count as f32)),
            ("heads", Value::count(problem.heads())),
            ("group", Value::count(limits.group)),
            ("short_queries", Value::count(limits.short_queries)),
            ("reach", Value::count(reach.map_or(OPEN, |(before, after)| before + after))),
            ("counter", Value::Pointer(self.counter)),
        ]);
        if let Some([parts, spans]) = limits.budgets {
            // It knows no head dim. Where stretches are longer, some splits have none.
            arguments.constants.extend([("INVARIANT", true.into()), ("STRETCH", LEAST_STRETCH.into())]);
            arguments
                .params
                .extend([("part_budget", Value::count(parts)), ("span_budget", Value::count(spans))]);
        }
        let geometry = Geometry { blocks: 1, threads: 256, shared_bytes: 1024, wants_l1: false };
        program.steps.push(arguments.launch("list_spans", self.target, geometry));
    }

    fn heads_kv(&self) -> f32 {
        (self.problem.heads() / self.limits.group) as f32
    }

    /// For `spans.cuh`.
    fn describe(&self, arguments: &mut Arguments) {
        let (problem, limits) = (self.problem, &self.limits);
        let layout = (problem.sequences(), problem.heads(), limits.group, limits.slots, limits.budgets);
        let signature = foldhash::quality::FixedState::default().hash_one(layout) as u32 >> 1 | 1;
        arguments.params.extend([
            ("signature", Value::count(signature)),
            ("tally", Value::Pointer(self.at)),
            ("planned_queries", Value::Pointer(self.part(1))),
            ("merged", Value::Pointer(self.part(2))),
            ("most_merged", Value::count(limits.merged)),
            ("most_parts", Value::count(limits.parts)),
        ]);
        arguments.params.extend([3, 4].map(|part| ("spans", Value::Pointer(self.part(part)))));
        arguments.params.extend(
            [limits.short_spans, limits.room[1]].map(|spans| ("most_spans", Value::count(spans as u32))),
        );
    }

    fn attach_partials(&self, arguments: &mut Arguments) {
        self.describe(arguments);
        arguments.constants.push(("PART_COLUMNS", part_columns(self.problem).into()));
        let [values, stats] = self.partials.map(Value::Pointer);
        arguments.params.extend([("partials", values), ("partial_stats", stats)]);
    }

    /// For `span_jobs.cuh` and `pages.cuh`. Returns the most jobs that there can be.
    pub fn attach(&self, tiling: Tiling, arguments: &mut Arguments) -> Result<u32> {
        let (problem, limits) = (self.problem, &self.limits);
        let [longest, _] = problem.max_lengths();
        // One span of a sequence that is shorter than a whole one needs fewer tiles.
        let queries = [limits.short_queries, SPAN_QUERIES].map(|queries| queries.min(longest).max(1));
        let tiles = queries.map(|queries| (queries * tiling.pack).div_ceil(tiling.block_q));
        let of_head = limits.short_spans * u64::from(tiles[0]) + limits.room[1] * u64::from(tiles[1]);
        let jobs = of_head.saturating_mul(tiling.heads(problem).into());
        ensure!(
            jobs < 1 << 29,
            Unsupported,
            "it may have {jobs} tiles, and the most is 2^29; split the batch"
        );
        self.attach_partials(arguments);
        arguments.pages(problem);
        arguments.flag_and_tensor("LATENT", problem, Operand::QLatent);
        arguments.params.extend(tiles.map(|tiles| ("span_tiles", Value::Divisor(tiles))));
        arguments.params.push(("job_heads", Value::Divisor(tiling.heads(problem))));
        Ok(jobs as u32)
    }

    /// One that is zero when the kernel starts.
    pub fn counter(&self, is_read: bool, program: &mut Program) -> Address {
        if is_read {
            let mut arguments = Arguments::new();
            arguments.params.push(("counter", Value::Pointer(self.counter)));
            // The step that lists the spans clears it too. The kernel is named all the same, so that calls with
            // a schedule and without are of one kind.
            let blocks = self.problem.options.schedule.into();
            let geometry = Geometry { blocks, threads: 32, shared_bytes: 0, wants_l1: false };
            program.steps.push(arguments.launch("clear_counter", self.target, geometry));
        }
        self.counter
    }

    /// Adds the last step of the call.
    pub fn finish(&self, program: &mut Program) {
        let problem = self.problem;
        let mut arguments = Arguments::new();
        arguments.sequences(problem);
        arguments.output(problem);
        arguments.output_scale(problem);
        self.attach_partials(&mut arguments);
        let [max_len_q, max_len_k] = problem.max_lengths();
        let head_results = problem.layout(Operand::MaxScores).map_or(0, |layout| layout.span_bytes() / 4);
        arguments.params.extend([
            ("heads", Value::Divisor(problem.heads())),
            ("max_len_q", Value::count(max_len_q)),
            ("max_len_k", Value::count(max_len_k)),
            ("clamps_lengths", Value::Int(problem.clamps_lengths.into())),
            ("head_results", Value::Pointer(Operand::MaxScores.into())),
            ("head_result_count", Value::count(head_results as u32)),
        ]);
        // One thread block fits an SM beside the jobs. Those that start later are only for many rows.
        let (threads, sms) = (256, u64::from(self.target.sm_count));
        let blocks = (problem.rows() * u64::from(part_columns(problem) / 4) / threads).clamp(sms, 3 * sms);
        let geometry =
            Geometry { blocks: blocks as u32, threads: threads as u32, shared_bytes: 64, wants_l1: false };
        program.steps.push(arguments.launch("finish_spans", self.target, geometry));
    }
}

/// The rows of a head's tallest tile: by the stated maximum, or else if no sequence is empty. Only choices of speed
/// may depend on it.
pub fn usual_rows(problem: &Problem) -> u32 {
    let spare = problem.len_q().saturating_sub(if problem.is_packed() { problem.sequences() } else { 1 });
    let longest = if problem.options.max_len_q.is_some() { problem.max_lengths()[0] } else { spare + 1 };
    longest.min(problem.len_q()).saturating_mul(group(problem, problem.heads_kv()))
}

/// Whether its sequences take single steps, or a few, so that reading the cache is the work.
pub fn is_decoding(problem: &Problem) -> bool {
    usual_rows(problem) <= USUAL_ROWS[0]
}
