//! The `hopper-backward` family: gradients on warpgroup products, on sm_90.

mod search;

use super::{
    estimate,
    pass::{Assembly, Deal, Pass, SPLIT_STEPS, TAIL_WAVES},
    portable,
    prepared::{GROUP_BYTES, Prepared, Sums},
};
use crate::{
    arch::Target,
    error::{Result, ensure},
    kernels::{
        Config, Family, Knob,
        arguments::{Arguments, Geometry, SharedLayout, SharedMemory, first_fitting, has_long_sides},
        config::{SWITCH, knobs},
        hopper::supports_operands,
        packed::{self, Lengths, SHORT_LENS},
    },
    plan::{Program, Step, Value},
    problem::{Operand, Problem},
};

pub struct HopperBackward;

const TILE_ROWS: u32 = 128;
const CONSUMER_WARPS: u32 = 8;
/// Of a consumer warp: a fragment of dQ in fp32, or its rows of a gradient 128 wide.
const STAGING_BYTES: u32 = 4096;

knobs! {
    /// The pass by keys adds up dQ too, in no fixed order. Otherwise dQ takes a pass of its own.
    one_pass: bool = SWITCH,
    /// The most queries or keys in a block. A pass whose registers do not allow 128 takes 64.
    block_columns: u32 = &[128, 64],
    /// In one pass, dQ's product is issued after dV's and not before.
    late_dq: bool = SWITCH,
    /// In one pass, dQ is sent to be added once the next step has started.
    late_send: bool = SWITCH,
    /// In one pass, the sums of dQ are cleared as they are first needed, and not all beforehand.
    late_clear: bool = SWITCH,
    /// How many groups of 16 queries' statistics are read while the products still run.
    early_stats: u32 = &[0, 4],
    /// In separate passes, the wait for dP is kept after the exponentials.
    hold: bool = SWITCH,
    /// How much memory the blocks of the tiles in flight may span, where long tiles go first.
    section_mib: u32 = &[8, 2, 16, 32],
    /// A mask tensor is scanned first, so that hidden blocks are skipped.
    scan: bool = SWITCH,
    /// In a packed batch, sequences up to this long go to warp products.
    short_len: u32 = SHORT_LENS,
    /// Where tiles of keys are few, their walks are split into no fewer steps than this.
    fewest_steps: u32 = SPLIT_STEPS,
}

/// The launch of one pass.
struct Kernel {
    pass: Pass,
    adds_dq: bool,
    columns: u32,
}

/// A thread's registers for the sums of a pass, and for S and dP of `columns`.
fn accumulators(problem: &Problem, pass: Pass, columns: u32) -> u32 {
    let [dqk, dv] = [pass.makes_dqk(), pass.makes_dv()].map(u32::from);
    (dqk * (problem.head_dim() + columns) + dv * problem.head_dim_v() + columns) / 2
}

/// The assembler leaves products little more than this.
const MOST_ACCUMULATORS: u32 = 192;

/// The columns of dQ that a warpgroup computes in one pass.
fn dq_columns(problem: &Problem) -> u32 {
    problem.head_dim().min(64)
}

/// The two warpgroups halve a block's dQ into pieces of 64 rows by at most 64 columns.
fn one_pass_columns(problem: &Problem) -> u32 {
    if problem.head_dim() <= 64 { 128 } else { 64 }
}

fn allows_one_pass(problem: &Problem) -> bool {
    let fits = accumulators(problem, Pass::KeysAndValues, one_pass_columns(problem)) <= MOST_ACCUMULATORS;
    // Beside blocks of 128 queries, a wider V leaves no shared memory to stage dQ in.
    let widest = if problem.head_dim() <= 64 { 64 } else { 128 };
    fits && problem.widest_head_dim() <= widest && !problem.options.deterministic
}

/// What both kernels on warpgroup products need.
pub(super) fn supports_gradients(problem: &Problem) -> Result<()> {
    ensure!(problem.rows() > 0, Unsupported, "hopper needs at least one query");
    let (heads_k, heads_v) = (problem.k.sizes[1], problem.v.sizes[1]);
    ensure!(
        heads_k == heads_v,
        Unsupported,
        "hopper's backward needs as many heads in K as in V, not {heads_k} and {heads_v}"
    );
    ensure!(
        problem.layout(Operand::WeightsGrad).is_none(),
        Unsupported,
        "hopper takes no gradient of the weights"
    );
    ensure!(problem.options.table_grads.is_empty(), Unsupported, "hopper makes no gradient of a table");
    Ok(())
}

impl Knobs {
    fn kernels(&self, problem: &Problem) -> Vec<Kernel> {
        if self.one_pass && Prepared::pads_little(problem) {
            return vec![Kernel {
                pass: Pass::KeysAndValues,
                adds_dq: true,
                columns: one_pass_columns(problem),
            }];
        }
        let together = accumulators(problem, Pass::KeysAndValues, 64) <= MOST_ACCUMULATORS;
        let kernel = |pass| {
            let roomy = problem.widest_head_dim() <= 128
                && accumulators(problem, pass, self.block_columns) <= MOST_ACCUMULATORS;
            Kernel { pass, adds_dq: false, columns: if roomy { self.block_columns } else { 64 } }
        };
        Pass::all(problem, together).map(kernel).collect()
    }

    fn deal(&self, kernel: &Kernel, lengths: &Lengths, problem: &Problem, target: &Target) -> Deal {
        Deal {
            tiling: kernel.pass.tiling(problem, TILE_ROWS, kernel.columns),
            slots: target.sm_count,
            passes: self.kernels(problem).len() as u32,
            takes_any_splits: false,
            section_bytes: u64::from(self.section_mib) << 20,
            // A tile that walks a whole group of heads is long, so SMs reach the tail far apart.
            tail_waves: if problem.heads() > problem.k.sizes[1] { 2 * TAIL_WAVES } else { TAIL_WAVES },
            lengths: lengths.clone(),
            fewest_steps: self.fewest_steps,
        }
    }
}

impl Kernel {
    /// The most generous that fits.
    fn lay_out(&self, problem: &Problem) -> SharedLayout {
        let choices = [([3, 3], true), ([2, 2], true), ([2, 2], false), ([2, 1], false)];
        let choices = choices.into_iter().skip(self.adds_dq.into());
        first_fitting(choices.map(|(stages, stages_out)| self.lay_out_with(problem, stages, stages_out)))
            .expect("the last fits every head dim")
    }

    fn lay_out_with(
        &self,
        problem: &Problem,
        [qk_stages, vdo_stages]: [u32; 2],
        stages_out: bool,
    ) -> SharedLayout {
        let tile_bytes = |rows: u32, columns: u32| rows * 2 * columns.next_multiple_of(64);
        let [row_qk_bytes, column_qk_bytes] =
            [TILE_ROWS, self.columns].map(|rows| tile_bytes(rows, problem.head_dim()));
        let [row_vdo_bytes, column_vdo_bytes] =
            [TILE_ROWS, self.columns].map(|rows| tile_bytes(rows, problem.head_dim_v()));
        let ds_bytes = if self.adds_dq { tile_bytes(self.columns, TILE_ROWS) } else { 0 };
        let staging_bytes = if stages_out { STAGING_BYTES } else { 0 };
        let mut shared = SharedMemory::default();
        let constants = vec![
            ("ROW_QK_BYTES", row_qk_bytes.into()),
            ("COLUMN_QK_BYTES", column_qk_bytes.into()),
            ("COLUMN_VDO_BYTES", column_vdo_bytes.into()),
            ("DS_BYTES", ds_bytes.into()),
            ("STAGING_BYTES", staging_bytes.into()),
            ("COLUMN_QK_STAGES", qk_stages.into()),
            ("COLUMN_VDO_STAGES", vdo_stages.into()),
            ("ROW_QK_AT", shared.take((1 + u32::from(self.adds_dq)) * row_qk_bytes)),
            ("COLUMN_QK_AT", shared.take(qk_stages * column_qk_bytes)),
            ("ROW_VDO_AT", shared.take(u32::from(self.pass.makes_dqk()) * row_vdo_bytes)),
            ("COLUMN_VDO_AT", shared.take(vdo_stages * column_vdo_bytes)),
            ("DS_AT", shared.take(2 * ds_bytes)),
            ("STAGING_AT", shared.take(CONSUMER_WARPS * staging_bytes)),
            (
                "STATS_AT",
                shared.take(
                    u32::from(self.pass != Pass::Queries) * qk_stages * self.columns / 16 * GROUP_BYTES,
                ),
            ),
            ("TASKS_AT", shared.take(2 * if problem.is_packed() { 48 } else { 32 })),
            ("STEPS_AT", shared.take(32 * qk_stages)),
            ("ROW_QK_BARRIERS_AT", shared.take(16 * 2)),
            ("COLUMN_QK_BARRIERS_AT", shared.take(16 * qk_stages)),
            ("ROW_VDO_BARRIERS_AT", shared.take(16)),
            ("COLUMN_VDO_BARRIERS_AT", shared.take(16 * vdo_stages)),
            ("DS_BARRIERS_AT", shared.take(16 * 2)),
        ];
        (shared.bytes, constants)
    }

    fn maps(&self, problem: &Problem) -> [(&'static str, Value); 6] {
        let map = |operand, box_rows| Value::map(problem, operand, box_rows);
        let [row_qk, row_vdo, column_qk, column_vdo] = self.pass.inputs();
        let [qk_grad, v_grad] =
            self.pass.outputs(problem).map(|output| output.map_or(row_qk, |(operand, _)| operand));
        [
            ("row_qk", map(row_qk, TILE_ROWS)),
            ("column_qk", map(column_qk, self.columns)),
            ("row_vdo", map(row_vdo, TILE_ROWS)),
            ("column_vdo", map(column_vdo, self.columns)),
            ("qk_grad_map", map(qk_grad, 16)),
            ("v_grad_map", map(v_grad, 16)),
        ]
    }
}

fn finish_queries(assembly: &Assembly<'_>, block_q: u32, sums: Sums) -> Step {
    let problem = assembly.problem;
    let row_blocks = assembly.prepared.groups / (block_q / 16);
    let mut arguments = Arguments::new();
    arguments.sequences(problem);
    arguments.constants.extend([
        ("Element", problem.dtype().into()),
        ("HEAD_DIM", problem.head_dim().into()),
        ("BLOCK_Q", block_q.into()),
        ("LATE_CLEAR", sums.are_cleared_late.into()),
        ("DQ_COLUMNS", dq_columns(problem).into()),
    ]);
    arguments.params.extend([
        ("q_grad", Value::tensor(Operand::QGrad, &problem.tensor(Operand::QGrad))),
        ("sums", Value::Pointer(assembly.prepared.sums)),
        ("scale", Value::Float(problem.scale)),
        ("shortest", Value::count(sums.shortest)),
        ("flags", Value::Pointer(assembly.prepared.flags)),
        ("row_blocks", Value::Divisor(row_blocks)),
        ("heads", Value::Divisor(problem.heads())),
    ]);
    let blocks = problem.batch() * problem.heads() * row_blocks;
    arguments.launch(
        "finish_queries",
        assembly.target,
        Geometry { blocks, threads: 32 * CONSUMER_WARPS, shared_bytes: 0, wants_l1: true },
    )
}

impl Family for HopperBackward {
    fn name(&self) -> &'static str {
        "hopper-backward"
    }

    fn knobs(&self) -> &'static [Knob] {
        Knobs::ALL
    }

    fn decisive_knobs(&self) -> [&'static [&'static str]; 2] {
        [&["scan", "short_len"], &["one_pass", "late_clear"]]
    }

    fn is_backward(&self) -> bool {
        true
    }

    fn is_fastest_at_scale(&self) -> bool {
        true
    }

    fn is_far_ahead(&self, problem: &Problem, _: &Target) -> bool {
        has_long_sides(problem)
    }

    fn supports(&self, problem: &Problem, target: &Target) -> Result<()> {
        use Operand::{K, KGrad, OutGrad, Q, QGrad, V, VGrad};
        supports_operands(problem, target, &[Q, K, V, OutGrad, QGrad, KGrad, VGrad])?;
        supports_gradients(problem)
    }

    fn suits(&self, problem: &Problem, target: &Target) -> bool {
        let time =
            |family: &dyn Family| family.estimate(problem, &family.default_config(problem, target), target);
        self.is_far_ahead(problem, target)
            || time(self).zip(time(&portable::PortableBackward)).map_or_else(
                || problem.max_lengths().iter().all(|&length| length > 64),
                |(own, other)| own < other,
            )
    }

    fn default_config(&self, problem: &Problem, target: &Target) -> Config {
        search::rule_of_thumb(problem, target).into_config(&Self)
    }

    fn estimate(&self, problem: &Problem, config: &Config, target: &Target) -> Option<f32> {
        estimate::covers(problem).then(|| search::microseconds(&Knobs::of(config), problem, target))
    }

    fn search_space(&self, problem: &Problem, target: &Target) -> Vec<Config> {
        search::space(problem, target).into_iter().map(|knobs| knobs.into_config(&Self)).collect()
    }

    fn program(&self, problem: &Problem, config: &Config, target: &Target) -> Result<Program> {
        let knobs = Knobs::of(config);
        ensure!(
            !knobs.one_pass || allows_one_pass(problem),
            Unsupported,
            "one_pass needs head dims up to 128, V's no more than 64 where Q's is, and is not deterministic"
        );
        let kernels = knobs.kernels(problem);
        // All passes by keys have the same blocks, as the statistics are padded to those.
        let block_q = kernels[0].columns;
        let (adds_dq, (lengths, short)) = (kernels[0].adds_dq, packed::divided(problem, knobs.short_len));
        let width = if adds_dq { dq_columns(problem) * TILE_ROWS / block_q } else { 0 };
        let sums = Sums { width, shortest: *lengths.start(), are_cleared_late: adds_dq && knobs.late_clear };
        let mut assembly = Assembly::new(problem, target, knobs.scan, block_q, sums)?;
        for (index, kernel) in kernels.iter().enumerate() {
            let (by_keys, prepared) = (kernel.pass != Pass::Queries, assembly.prepared);
            let deal = knobs.deal(kernel, &lengths, problem, target);
            // Of a head, as `Sequence::first_block` counts them.
            let query_blocks = prepared.groups / if problem.is_packed() { 1 } else { block_q / 16 };
            assembly.add_pass(kernel.pass, deal, |mut arguments, jobs| {
                arguments.constants.extend([
                    ("ADDS_DQ", kernel.adds_dq.into()),
                    ("DQ_COLUMNS", dq_columns(problem).into()),
                    ("LATE_DQ", (kernel.adds_dq && knobs.late_dq).into()),
                    ("LATE_SEND", (kernel.adds_dq && knobs.late_send).into()),
                    ("LATE_CLEAR", sums.are_cleared_late.into()),
                    ("EARLY_STATS", if by_keys { knobs.early_stats } else { 0 }.into()),
                    ("HOLD", (!kernel.adds_dq && kernel.pass.makes_dqk() && knobs.hold).into()),
                    ("CONSUMER_REGISTERS", 240.into()),
                    ("PRODUCER_REGISTERS", 24.into()),
                ]);
                let (shared_bytes, offsets) = kernel.lay_out(problem);
                arguments.constants.extend(offsets);
                arguments.params.extend([
                    ("query_blocks", Value::count(query_blocks)),
                    ("counter", Value::Pointer(prepared.counter(index))),
                    ("sums", Value::Pointer(prepared.sums)),
                    ("flags", Value::Pointer(prepared.flags)),
                ]);
                arguments.params.extend(kernel.maps(problem));
                let geometry = Geometry {
                    blocks: jobs.min(target.sm_count),
                    threads: 128 + 32 * CONSUMER_WARPS,
                    shared_bytes,
                    wants_l1: true,
                };
                arguments.launch("hopper_backward", target, geometry)
            })?;
        }
        if adds_dq {
            assembly.program.steps.push(finish_queries(&assembly, block_q, sums));
        }
        if let Some(short) = short {
            portable::add_short_passes(&mut assembly, &short)?;
        }
        assembly.finish()
    }
}
