//! One pass over the scores, as far as the families agree on it.

use std::ops::Range;

use super::{
    parts::{Destination, TileParts},
    prepared::{Prepared, Sums},
};
use crate::{
    arch::Target,
    error::{Result, ensure},
    kernels::{
        arguments::{Arguments, Sections, Tiling, group},
        mask::MaskSource,
        packed::{Lengths, Listed, Request, Splitting},
    },
    plan::{Address, Program, Step, Value},
    problem::{Layout, Operand, Problem},
};

/// Which gradients a pass makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
    Queries,
    Keys,
    Values,
    KeysAndValues,
}

impl Pass {
    /// The passes that together make all three gradients, less those with nothing to write.
    pub fn all(problem: &Problem, keys_with_values: bool) -> impl Iterator<Item = Self> + use<> {
        let (problem, together) = (*problem, keys_with_values && problem.k.sizes[1] == problem.v.sizes[1]);
        let passes: &[Self] = if together {
            &[Self::KeysAndValues, Self::Queries]
        } else {
            &[Self::Values, Self::Keys, Self::Queries]
        };
        passes
            .iter()
            .copied()
            .filter(move |pass| pass.outputs(&problem).iter().flatten().any(|(_, it)| !it.is_empty()))
    }

    pub fn makes_dqk(self) -> bool {
        self != Self::Values
    }

    pub fn makes_dv(self) -> bool {
        matches!(self, Self::Values | Self::KeysAndValues)
    }

    /// Those with the tile's rows, and those with a block's columns: Q and dO, or K and V.
    pub fn inputs(self) -> [Operand; 4] {
        use Operand::{K, OutGrad, Q, V};
        if self == Self::Queries { [Q, OutGrad, K, V] } else { [K, V, Q, OutGrad] }
    }

    /// dQ or dK, and dV.
    pub fn outputs(self, problem: &Problem) -> [Option<(Operand, Layout)>; 2] {
        let qk = if self == Self::Queries { Operand::QGrad } else { Operand::KGrad };
        [(self.makes_dqk(), qk), (self.makes_dv(), Operand::VGrad)]
            .map(|(makes, it)| makes.then(|| (it, problem.tensor(it))))
    }

    pub fn tiling(self, problem: &Problem, rows: u32, columns: u32) -> Tiling {
        let by_keys =
            |layout: Layout| Tiling { key_heads: Some(layout.sizes[1]), ..Tiling::by_queries(columns, rows) };
        match self {
            Self::Queries => Tiling::by_queries(rows, columns),
            Self::Values => by_keys(problem.v),
            Self::Keys | Self::KeysAndValues => by_keys(problem.k),
        }
    }
}

/// How a family wants a pass dealt out.
#[derive(Clone)]
pub struct Deal {
    pub tiling: Tiling,
    /// How many tiles keep the GPU busy. With fewer, their steps are split.
    pub slots: u32,
    /// How many passes share those.
    pub passes: u32,
    /// Whether one kernel serves a rectangular batch whole and split. That takes a few registers.
    pub takes_any_splits: bool,
    pub section_bytes: u64,
    /// How many waves of tiles of keys the last section has at least.
    pub tail_waves: u32,
    /// Of a packed batch.
    pub lengths: Lengths,
    /// Of a split of a tile of keys, in a rectangular batch.
    pub fewest_steps: u32,
}

/// The usual [`Deal::tail_waves`], in which each long tile has a short one to follow it.
pub const TAIL_WAVES: u32 = 2;
/// A split must pay for its fp32 sums.
pub const FEWEST_STEPS: u32 = 8;
/// The values of the knob `fewest_steps`.
pub const SPLIT_STEPS: &[u32] = &[FEWEST_STEPS, 2];
/// A shorter walk ends before the launches that add up its splits would.
const SHORTEST_SPLIT_WALK: u64 = 6;

/// The values of `fewest_steps` that are worth timing, with the rule of thumb's first. Where few tiles of keys walk
/// a group's heads one by one, the GPU waits for them with most of its SMs idle.
pub fn fewest_steps_choices(problem: &Problem, tile_rows: u32, target: &Target) -> &'static [u32] {
    let tiles = Pass::Keys.tiling(problem, tile_rows, tile_rows).tiles(problem);
    match tiles.div_ceil(target.sm_count.div_ceil(2)) {
        _ if problem.is_packed() || problem.heads() == problem.k.sizes[1] => &[FEWEST_STEPS],
        1 => &[2, FEWEST_STEPS],
        2..=8 => SPLIT_STEPS,
        _ => &[FEWEST_STEPS],
    }
}

/// Of the tiles of a causal square, which fill so many `waves`, and whose longest has `steps`.
fn splits_of_triangle(waves: f32, steps: u64) -> u32 {
    /// Jobs even out in pairs of a long and a short one, so about three waves leave SMs idle a tenth of the time.
    const UNEVEN_WAVES: Range<f32> = 2.35..3.3;
    /// Shorter jobs lose less by that than by one more set of fp32 sums.
    const LONG_JOB: u64 = 100;
    // The longest tile is twice the mean. A little more than its share costs less than splitting does.
    let splits = (2.0 / waves - 0.2).ceil() as u32;
    let is_uneven = splits > 1 && UNEVEN_WAVES.contains(&(waves * splits as f32));
    splits + u32::from(is_uneven && steps >= LONG_JOB * u64::from(splits))
}

impl Deal {
    /// Of each tile of a rectangular batch: so many that no job takes longer than an even share of all.
    pub fn splits(&self, problem: &Problem) -> u32 {
        let tiles = self.tiling.tiles(problem);
        // A mask's lists of blocks come between the passes, which then run one by one.
        let slots = if problem.mask.is_some() { self.slots } else { self.slots.div_ceil(self.passes) };
        let is_triangle = problem.rules.keys_before().is_none() && problem.rules.keys_after().is_some();
        let steps = u64::from(self.group(problem)) * u64::from(self.tiling.column_blocks(problem));
        let wanted = match is_triangle && problem.len_q() == problem.len_k() {
            true => splits_of_triangle(tiles as f32 / slots as f32, steps),
            false => slots * (1 + u32::from(problem.is_uneven())) / tiles,
        };
        let fewest = if self.tiling.is_by_keys() { self.fewest_steps } else { FEWEST_STEPS };
        let most = if steps < SHORTEST_SPLIT_WALK { 1 } else { steps / u64::from(fewest) };
        most.min(wanted.into()).max(1) as u32
    }

    /// `None` if no offsets give a packed batch a tile that is worth splitting. Equal lengths have the least work.
    fn splitting(&self, problem: &Problem) -> Option<Splitting> {
        let (rules, columns_axis) = (problem.rules, usize::from(!self.tiling.is_by_keys()));
        let reach = rules.band().map_or(u32::MAX, |(a, b)| a + b + self.tiling.tile_rows());
        let steps = |lengths: [u32; 2]| {
            let columns = lengths[columns_axis].min(reach).min(*self.lengths.end());
            u64::from(self.group(problem)) * u64::from(columns.div_ceil(self.tiling.block_columns()))
        };
        let all_steps = u64::from(self.tiling.tiles(problem)) * steps(problem.mean_lengths()) / 2;
        let (slots, fewest_steps, most_steps) = (self.slots, 2 * FEWEST_STEPS, steps(problem.max_lengths()));
        let is_long = most_steps > (all_steps / u64::from(slots)).max(fewest_steps.into());
        is_long.then_some(Splitting { slots, fewest_steps, most_steps })
    }

    fn group(&self, problem: &Problem) -> u32 {
        self.tiling.key_heads.map_or(1, |heads| group(problem, heads))
    }
}

/// A backward program, as its steps are gathered.
pub struct Assembly<'a> {
    pub problem: &'a Problem,
    pub target: &'a Target,
    pub program: Program,
    pub prepared: Prepared,
    /// The jobs of the latest pass over a packed batch.
    pub listed: Option<Listed>,
    /// Where that pass left its parts, and how many bytes there are. The next may use them again.
    parts: (Address, u64),
    mask: MaskSource<'a>,
    /// Whether some pass so far adds to the gradients of the tables.
    has_table_grads: bool,
    /// By the passes over a rectangular batch.
    written: Vec<Destination>,
    /// How many steps there were after the latest of those.
    steps_at_last_pass: Option<usize>,
}

impl<'a> Assembly<'a> {
    /// Starts with the mask's scan and the preparation of the rows.
    pub fn new(
        problem: &'a Problem,
        target: &'a Target,
        scan: bool,
        block_q: u32,
        sums: Sums,
    ) -> Result<Self> {
        let mut program = Program::default();
        let mask = MaskSource::new(problem, scan, target, &mut program)?;
        let prepared = Prepared::new(problem, block_q, sums, target, &mut program)?;
        Ok(Self {
            problem,
            target,
            program,
            prepared,
            listed: None,
            parts: (Operand::Workspace.into(), 0),
            mask,
            has_table_grads: false,
            written: Vec::new(),
            steps_at_last_pass: None,
        })
    }

    /// `launch` gets the arguments of `gradients.cuh` and `schedule.cuh`, and the most jobs that there can be.
    pub fn add_pass(
        &mut self,
        pass: Pass,
        deal: Deal,
        launch: impl FnOnce(Arguments, u32) -> Step,
    ) -> Result<()> {
        let problem = self.problem;
        let mut arguments = Arguments::for_recomputing(problem, deal.tiling);
        self.mask.attach(deal.tiling, &mut self.program, &mut arguments)?;
        arguments.constants.extend([
            ("Element", problem.dtype().into()),
            ("HEAD_DIM_V", problem.head_dim_v().into()),
            ("MAKES_DQK", pass.makes_dqk().into()),
            ("MAKES_DV", pass.makes_dv().into()),
            ("FOLLOWS_PASS", (self.steps_at_last_pass == Some(self.program.steps.len())).into()),
        ]);
        if pass.makes_dqk() {
            arguments.score_derivatives(problem, !std::mem::replace(&mut self.has_table_grads, true));
        }
        arguments.params.extend(self.prepared.params());
        arguments
            .params
            .extend([("scale", Value::Float(problem.scale)), ("group", Value::count(deal.group(problem)))]);
        let outputs: Vec<_> = pass.outputs(problem).into_iter().flatten().collect();
        let whole = |(operand, layout): (Operand, Layout)| Value::tensor(operand, &layout);
        arguments
            .params
            .extend([("qk_grad", whole(outputs[0])), ("v_grad", whole(outputs[outputs.len() - 1]))]);
        match problem.is_packed() {
            true => self.add_listed(pass, &deal, arguments, launch),
            false => self.add_rectangular(&outputs, &deal, arguments, launch),
        }
    }

    fn add_rectangular(
        &mut self,
        outputs: &[(Operand, Layout)],
        deal: &Deal,
        mut arguments: Arguments,
        launch: impl FnOnce(Arguments, u32) -> Step,
    ) -> Result<()> {
        let (problem, tiles) = (self.problem, deal.tiling.tiles(self.problem));
        ensure!(
            tiles < 1 << 27,
            Unsupported,
            "it has {tiles} tiles or more, and backward takes under 2^27; split the batch"
        );
        let splits = deal.splits(problem);
        let sections = Sections::new(deal.section_bytes, self.target).with_tail(deal.tail_waves * deal.slots);
        arguments.schedule(problem, deal.tiling, sections);
        let destinations = outputs
            .iter()
            .map(|&(operand, layout)| Destination::new(operand, layout, splits, &mut self.program));
        let destinations = destinations.collect::<Result<Vec<_>>>()?;
        let is_aligned = outputs.iter().all(|(_, layout)| layout.has_aligned_fours());
        arguments.constants.extend([
            ("SPLIT", (splits > 1 || deal.takes_any_splits).into()),
            ("ALIGNED", is_aligned.into()),
        ]);
        arguments.constants.extend(deal.takes_any_splits.then_some(("ANY_SPLITS", true.into())));
        arguments.params.extend([
            ("qk_parts", destinations[0].tensor()),
            ("v_parts", destinations[destinations.len() - 1].tensor()),
            ("batches", Value::count(problem.batch())),
            ("splits", Value::Divisor(splits)),
            ("jobs", Value::count(tiles * splits)),
        ]);
        self.program.steps.push(launch(arguments, tiles * splits));
        self.written.extend(destinations);
        self.steps_at_last_pass = Some(self.program.steps.len());
        Ok(())
    }

    /// Those of split passes. They come after all passes, which then follow each other and run side by side.
    pub fn add_sums_of_parts(&mut self) {
        Destination::finish(&self.written, self.target, &mut self.program);
    }

    fn add_listed(
        &mut self,
        pass: Pass,
        deal: &Deal,
        mut arguments: Arguments,
        launch: impl FnOnce(Arguments, u32) -> Step,
    ) -> Result<()> {
        let (problem, target, tiling) = (self.problem, self.target, deal.tiling);
        let splitting = deal.splitting(problem);
        let section_bytes = Sections::new(deal.section_bytes, target).bytes;
        let request = Request { tiling, lengths: deal.lengths.clone(), section_bytes, splitting };
        let listed = *self.listed.insert(request.list(problem, target, &mut self.program)?);
        listed.attach(&mut arguments);
        let parts = TileParts::new(pass.outputs(problem), tiling, request.most_parts(problem), |bytes| {
            if bytes > self.parts.1 {
                self.parts = (self.program.reserve(bytes), bytes);
            }
            self.parts.0
        });
        arguments
            .constants
            .extend([("SPLIT", splitting.is_some().into()), ("ALIGNED", parts.is_aligned().into())]);
        arguments.params.extend(parts.params());
        arguments.params.push(("splits", Value::Divisor(1)));
        self.program.steps.push(launch(arguments, listed.most_jobs));
        parts.finish(problem, &listed, target, &mut self.program);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{arch::Arch, kernels, problem::DType};

    /// The thread blocks of the pass by keys, under the rule of thumb.
    fn jobs(shape: [usize; 4], heads_kv: usize) -> u32 {
        let problem = Problem::builder(DType::Bf16, shape).heads_kv(heads_kv).backward().build().unwrap();
        let target = Target::typical(Arch::SM_90);
        let program =
            kernels::program(&problem, &kernels::default_config(&problem, &target).unwrap(), &target);
        program.unwrap().launches().nth(1).unwrap().blocks
    }

    #[test]
    fn long_causal_jobs_avoid_a_third_wave() {
        assert_eq!([0.97, 1.45, 2.9].map(|waves| splits_of_triangle(waves, 336)), [2, 3, 1]);
        assert_eq!(splits_of_triangle(1.45, 48), 2);
    }

    #[test]
    fn short_walks_over_a_group_are_split_only_while_sms_are_idle() {
        assert_eq!(jobs([1, 21, 35, 128], 3), 3 * 7);
        assert_eq!(jobs([6, 4, 200, 128], 1), 12 * 5);
        assert_eq!(jobs([200, 21, 35, 128], 3), 600);
        assert_eq!(jobs([1, 6, 35, 128], 3), 3);
    }
}
