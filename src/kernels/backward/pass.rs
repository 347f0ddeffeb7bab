//! One pass over the scores, as far as the families agree on it.

use super::{parts::Destination, prepared::Prepared};
use crate::{
    arch::Target,
    error::{Result, ensure},
    kernels::{
        arguments::{Arguments, Sections, Tiling, group},
        mask::MaskSource,
    },
    plan::{Program, Step, Value},
    problem::{DType, Layout, Operand, Problem},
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
#[derive(Clone, Copy)]
pub struct Deal {
    pub tiling: Tiling,
    /// How many tiles keep the GPU busy. With fewer, their steps are split.
    pub slots: u32,
    pub section_bytes: u64,
}

impl Deal {
    fn splits(&self, problem: &Problem) -> u32 {
        /// A split must pay for its fp32 sums.
        const FEWEST_STEPS: u64 = 8;
        let wanted = self.slots * (1 + u32::from(problem.is_uneven())) / self.tiling.tiles(problem);
        let steps = u64::from(self.group(problem)) * u64::from(self.tiling.column_blocks(problem));
        (steps / FEWEST_STEPS).min(wanted.into()).max(1) as u32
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
    mask: MaskSource<'a>,
}

impl<'a> Assembly<'a> {
    /// Starts with the mask's scan and the preparation of the rows.
    pub fn new(
        problem: &'a Problem,
        target: &'a Target,
        scan: bool,
        block_q: u32,
        sums_width: u32,
    ) -> Result<Self> {
        let mut program = Program::default();
        let mask = MaskSource::new(problem, scan, target, &mut program)?;
        let prepared = Prepared::new(problem, block_q, sums_width, target, &mut program)?;
        Ok(Self { problem, target, program, prepared, mask })
    }

    /// `launch` gets the arguments of `gradients.cuh` and `schedule.cuh`, and the number of jobs.
    pub fn add_pass(
        &mut self,
        pass: Pass,
        deal: Deal,
        launch: impl FnOnce(Arguments, u32) -> Step,
    ) -> Result<()> {
        let (problem, tiling) = (self.problem, deal.tiling);
        let tiles = tiling.tiles(problem);
        ensure!(
            tiles < 1 << 27,
            Unsupported,
            "it has {tiles} tiles or more, and backward takes under 2^27; split the batch"
        );
        let splits = deal.splits(problem);
        let mut arguments = Arguments::for_recomputing(problem, tiling);
        arguments.schedule(
            problem,
            tiling,
            Sections::new(deal.section_bytes, self.target).with_tail(2 * deal.slots),
        );
        self.mask.attach(tiling, &mut self.program, &mut arguments)?;

        let outputs = pass.outputs(problem).into_iter().flatten();
        let destinations =
            outputs.map(|(operand, layout)| Destination::new(operand, layout, splits, &mut self.program));
        let destinations = destinations.collect::<Result<Vec<_>>>()?;
        arguments.constants.extend([
            ("Element", problem.dtype().into()),
            ("Gradient", if splits > 1 { DType::F32 } else { problem.dtype() }.into()),
            ("HEAD_DIM_V", problem.head_dim_v().into()),
            ("MAKES_DQK", pass.makes_dqk().into()),
            ("MAKES_DV", pass.makes_dv().into()),
            ("SPLIT", (splits > 1).into()),
            ("ALIGNED", destinations.iter().all(Destination::is_aligned).into()),
        ]);
        arguments.params.extend(self.prepared.params());
        arguments.params.extend([
            ("qk_grad", destinations[0].tensor()),
            ("v_grad", destinations[destinations.len() - 1].tensor()),
            ("scale", Value::Float(problem.scale)),
            ("batches", Value::count(problem.batch())),
            ("group", Value::count(deal.group(problem))),
            ("splits", Value::Divisor(splits)),
        ]);
        self.program.steps.push(launch(arguments, tiles * splits));
        destinations.iter().for_each(|destination| destination.finish(self.target, &mut self.program));
        Ok(())
    }
}
