//! Runs a problem under one config, on the GPU or on the tests' simulator, and judges the result.

use std::ops::Range;

use super::{
    cache,
    expected::{Expected, Piece},
    inputs::{Inputs, forward_of},
    output::{Accuracy, Mismatch, Output},
    tensor::{POISON, decode_row, row_bytes, rows},
};
use crate::{
    arch::Target,
    error::{Error, Result},
    kernels::{self, Config},
    plan::{Launch, Program},
    problem::{Layout, Operand, Problem},
};

/// Why a check did not pass.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stop {
    Failed(String),
    Skipped(String),
}

impl Stop {
    pub(super) fn during(self, what: &str) -> Self {
        match self {
            Self::Failed(reason) => Self::Failed(format!("in {what}: {reason}")),
            skipped => skipped,
        }
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<Mismatch> for Stop {
    fn from(mismatch: Mismatch) -> Self {
        Self::Failed(mismatch.0)
    }
}

/// One run of a program, on fresh [buffers](Inputs::buffers).
pub struct Run<'a> {
    /// Runs first, with a workspace of its own, to leave a backward program its output and statistics.
    pub forward: Option<&'a Program>,
    pub program: &'a Program,
    pub inputs: &'a Inputs,
    pub with_stats: bool,
    /// Picks the order of events, where the backend has a say in it.
    pub seed: u64,
    /// The bytes to hand back.
    pub fetch: &'a [Piece],
}

/// Something that runs programs.
pub trait Backend: Sync {
    /// The GPU, if it is a real one. Only that is given huge cases.
    fn hardware(&self) -> Option<Target> {
        None
    }

    /// Does the slow part of a launch ahead of time.
    fn compile(&self, launch: &Launch) -> Result<(), Stop>;

    fn run(&self, call: &Run) -> Result<Vec<Vec<u8>>, Stop>;
}

/// The steps that leave a backward problem its output and statistics, under the default config. A forward
/// problem has none.
pub fn forward_program(problem: &Problem, target: &Target) -> Result<Option<Program>> {
    let program = |forward| kernels::program(&forward, &kernels::default_config(&forward, target)?, target);
    problem.is_backward().then(|| forward_of(problem).and_then(program)).transpose()
}

/// A config, and where it runs.
#[derive(Clone, Copy)]
pub struct Runner<'a> {
    pub backend: &'a dyn Backend,
    pub config: &'a Config,
    pub target: Target,
}

impl Runner<'_> {
    /// The whole span of each output.
    pub fn outputs(&self, inputs: &Inputs, expected: &Expected, seed: u64) -> Result<Vec<Vec<u8>>, Stop> {
        self.call(inputs, false, seed, &expected.outputs().iter().map(whole).collect::<Vec<_>>())
    }

    /// The same inputs, with the mask scanned or the schedule made ahead of the call.
    pub fn prepared(&self, inputs: &Inputs) -> Result<Inputs, Stop> {
        let (operand, program) = match inputs.problem.is_on_cache() {
            true => (Operand::Schedule, kernels::schedule_program(&inputs.problem, &self.target)?),
            false => (Operand::MaskSummary, kernels::scan_program(&inputs.problem, &self.target)?),
        };
        let made =
            self.alone(&program, inputs, &[(Operand::Workspace, 0..program.workspace_bytes)])?.concat();
        Ok(Inputs { problem: inputs.problem.prepared(), prepared: Some((operand, made)), ..inputs.clone() })
    }

    /// Also hands back the outputs.
    pub fn check_all_rows(
        &self,
        inputs: &Inputs,
        expected: &Expected,
    ) -> Result<(Vec<Vec<u8>>, Accuracy), Stop> {
        let (problem, outputs) = (&inputs.problem, expected.outputs());
        let mut fetch: Vec<_> = outputs.iter().map(whole).collect();
        let span_of = |it| (it, 0..problem.tensor(it).span_bytes());
        if !problem.is_backward() {
            fetch.extend([Operand::Stats, Operand::Lse].map(span_of));
        }
        let appended: &[_] = if problem.options.new_keys.is_some() { &[Operand::K, Operand::V] } else { &[] };
        fetch.extend(appended.iter().copied().map(span_of));
        let mut spans = self.call(inputs, true, 0, &fetch)?;
        for (&operand, span) in appended.iter().zip(spans.split_off(spans.len() - appended.len())) {
            cache::check_appended(inputs, operand, &span)?;
        }
        let accuracy = expected.check(&spans)?;
        if let [stats, lse] = &spans.split_off(outputs.len())[..] {
            expected.check_stats(stats, lse)?;
        }
        outputs.iter().zip(&spans).try_for_each(|(it, span)| check_gaps(it.operand, &it.layout, span))?;
        Ok((spans, accuracy))
    }

    /// `expected` is of [sampled rows](Expected::sampled_rows).
    pub fn check_sampled_rows(&self, inputs: &Inputs, expected: &Expected) -> Result<Accuracy, Stop> {
        let mut expected = expected.clone();
        if let Some(forward) = forward_program(&inputs.problem, &self.target)? {
            expected =
                expected.with_sampled_keys(inputs, |it| self.alone(&forward, &inputs.forward(), it))?;
        }
        let is_small = |output: &Output| output.layout.span_bytes() < 1 << 28;
        let pieces = |output: &Output| match is_small(output) {
            true => vec![whole(output)],
            false => output.rows().map(|row| (output.operand, row_bytes(&output.layout, row))).collect(),
        };
        let fetch: Vec<_> = expected.outputs().iter().flat_map(pieces).collect();
        let fetched = self.call(inputs, false, 0, &fetch)?;
        let check = |output: &Output| {
            let mut own = fetch
                .iter()
                .zip(&fetched)
                .filter(|((operand, _), _)| *operand == output.operand)
                .map(|it| it.1);
            match is_small(output) {
                true => output.check(own.next().map_or(&[], Vec::as_slice)),
                false => output.check_rows(own.map(|bytes| decode_row(&output.layout, bytes).collect())),
            }
        };
        Ok(Accuracy::worst_of(expected.outputs().iter().map(check))?)
    }

    fn call(
        &self,
        inputs: &Inputs,
        with_stats: bool,
        seed: u64,
        fetch: &[Piece],
    ) -> Result<Vec<Vec<u8>>, Stop> {
        let forward = forward_program(&inputs.problem, &self.target)?;
        let program = &kernels::program(&inputs.problem, self.config, &self.target)?;
        self.backend.run(&Run { forward: forward.as_ref(), program, inputs, with_stats, seed, fetch })
    }

    fn alone(&self, program: &Program, inputs: &Inputs, fetch: &[Piece]) -> Result<Vec<Vec<u8>>, Stop> {
        self.backend.run(&Run { forward: None, program, inputs, with_stats: true, seed: 2, fetch })
    }
}

fn whole(output: &Output) -> Piece {
    (output.operand, 0..output.layout.span_bytes())
}

/// What lies between an output's elements belongs to someone else.
fn check_gaps(operand: Operand, layout: &Layout, span: &[u8]) -> Result<(), Mismatch> {
    let mut gaps = span.to_vec();
    for row in rows(layout).filter(|_| !layout.is_empty()) {
        let Range { start, end } = row_bytes(layout, row);
        for element in gaps[start as usize..end as usize].chunks_mut(layout.byte_strides()[3] as usize) {
            element[..layout.dtype.bytes() as usize].fill(POISON);
        }
    }
    let written = gaps.iter().position(|&byte| byte != POISON);
    written.map_or(Ok(()), |at| {
        Err(Mismatch(format!("byte {at} of {operand:?} is written, but is in no element")))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{problem::DType, verify::HostTensor};

    #[test]
    fn a_store_between_rows_is_found() {
        let layout = Layout::new(DType::F16, [1, 1, 2, 3], [0, 0, 5, 1], 16);
        let mut span = HostTensor::from_fn(layout, |_| 1.0).period().to_vec();
        assert!(check_gaps(Operand::Out, &layout, &span).is_ok());
        span[6] = 0;
        assert!(check_gaps(Operand::Out, &layout, &span).unwrap_err().0.starts_with("byte 6"));
    }
}
