//! Runs one case under one config, on the GPU or on the tests' simulator, and judges the result.

use std::{
    collections::HashSet,
    ops::Range,
    sync::{Arc, OnceLock},
};

use rayon::prelude::*;

use super::{
    case::Case,
    cases,
    expected::{Accuracy, Expected, Mismatch},
    inputs::Inputs,
    tensor::{POISON, decode_row, row_bytes, rows},
};
use crate::{
    arch::{Arch, Target},
    error::{Error, Result},
    kernels::{self, Config},
    plan::{Launch, Program, Role},
    problem::{Layout, Problem},
};

/// Why a check did not pass.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stop {
    Failed(String),
    Skipped(String),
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
pub struct Call<'a> {
    pub program: &'a Program,
    pub inputs: &'a Inputs,
    pub with_stats: bool,
    /// Picks the order of events, where the backend has a say in it.
    pub seed: u64,
    /// The bytes to hand back.
    pub fetch: &'a [(Role, Range<u64>)],
}

/// Something that runs programs.
pub trait Backend: Sync {
    /// The GPU, if it is a real one. Only that is given huge cases.
    fn hardware(&self) -> Option<Target> {
        None
    }

    /// Does the slow part of a launch ahead of time.
    fn compile(&self, launch: &Launch) -> Result<(), Stop>;

    fn run(&self, call: &Call) -> Result<Vec<Vec<u8>>, Stop>;
}

/// A case, and its inputs and reference once some family's check has needed them.
struct Shared {
    case: Case,
    prepared: OnceLock<Result<(Inputs, Expected)>>,
}

/// A case under one config.
#[derive(Clone)]
pub struct Check {
    name: String,
    arch: Arch,
    shared: Arc<Shared>,
    /// Or why nothing serves the case.
    config: Result<Config>,
}

/// The same config with its scan turned on, if it was off: most cases are too small for it to pay.
fn with_scan(config: &Config) -> Option<Config> {
    let knobs = config.knobs().map(|(knob, value)| (knob.name, if knob.name == "scan" { 1 } else { value }));
    Config::from_names(config.family().name(), knobs).ok().filter(|scanning| scanning != config)
}

impl Check {
    /// Each case under each family that supports it, a sample of each search space, and the shipped winners.
    pub fn all(arch: Arch) -> Result<Vec<Self>> {
        let mut checks = Vec::new();
        for case in cases::all() {
            let (problem, target) = (case.problem()?, case.target(arch));
            let able = kernels::families()
                .iter()
                .filter(|it| problem.rows() > 0 && it.supports(&problem, &target).is_ok());
            let mut configs: Vec<_> =
                able.map(|family| Ok(family.default_config(&problem, &target))).collect();
            if configs.is_empty() {
                configs.push(kernels::default_config(&problem, &target));
            }
            let scanning: Vec<_> = configs.iter().flatten().filter_map(with_scan).map(Ok).collect();
            if problem.mask.is_some() {
                let name = format!("{}::scanned", case.name);
                checks.extend(Self::of(arch, case.clone().named(name), scanning));
            }
            checks.extend(Self::of(arch, case, configs));
        }
        let chosen = cases::covering_sample(arch)?.into_iter().chain(cases::winners(arch)?);
        checks.extend(chosen.flat_map(|(case, config)| Self::of(arch, case, [Ok(config)])));
        Ok(checks)
    }

    /// Each case for which `config` is legal.
    pub fn all_under(arch: Arch, config: &Config) -> Vec<Self> {
        let checks = cases::all().into_iter().flat_map(|case| Self::of(arch, case, [Ok(config.clone())]));
        checks.filter(|check| check.program().is_ok()).collect()
    }

    fn of(
        arch: Arch,
        case: Case,
        configs: impl IntoIterator<Item = Result<Config>>,
    ) -> impl Iterator<Item = Self> {
        let shared = Arc::new(Shared { case, prepared: OnceLock::new() });
        configs.into_iter().map(move |config| {
            let family = config.as_ref().map_or("unserved", |config| config.family().name());
            Self { name: format!("{family}::{}", shared.case.name), arch, shared: shared.clone(), config }
        })
    }

    /// `family::group::case`
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn is_huge(&self) -> bool {
        self.shared.case.is_huge
    }

    pub fn program(&self) -> Result<Program> {
        kernels::program(&self.shared.case.problem()?, self.config()?, &self.shared.case.target(self.arch))
    }

    /// Compiles all that these checks launch, side by side. A kernel that fails will fail its checks.
    pub fn compile_all<'a>(checks: impl IntoIterator<Item = &'a Self>, backend: &dyn Backend) -> usize {
        let programs: Vec<_> = checks.into_iter().filter_map(|check| check.program().ok()).collect();
        let mut seen = HashSet::new();
        let launches: Vec<_> =
            programs.iter().flat_map(Program::launches).filter(|it| seen.insert(&it.kernel)).collect();
        launches.par_iter().with_max_len(1).for_each(|launch| drop(backend.compile(launch)));
        launches.len()
    }

    /// Call it from outside rayon's pool: it may wait for another check's reference.
    pub fn run(&self, backend: &dyn Backend) -> Result<Accuracy, Stop> {
        self.in_context(|inputs, expected| match (self.is_huge(), backend.hardware()) {
            (false, _) => self.run_small(backend, inputs, expected),
            (true, None) => Err(Stop::Skipped("too large to simulate".to_owned())),
            (true, Some(target)) => {
                let program = kernels::program(&inputs.problem, self.config()?, &target)?;
                check_sampled_rows(backend, &program, inputs, expected)
            }
        })
    }

    /// Checks that two backends give the same output, but for rounding.
    pub fn compare(&self, first: &dyn Backend, second: &dyn Backend) -> Result<Accuracy, Stop> {
        self.in_context(|inputs, expected| {
            let program = self.program()?;
            let outputs = [output(first, &program, inputs, 0)?, output(second, &program, inputs, 0)?];
            Ok(expected.check_agreement(&outputs[0], &outputs[1])?)
        })
    }

    fn config(&self) -> Result<&Config> {
        self.config.as_ref().map_err(Clone::clone)
    }

    fn in_context<T>(&self, body: impl FnOnce(&Inputs, &Expected) -> Result<T, Stop>) -> Result<T, Stop> {
        let config = self.config().map_err(|reason| Stop::Skipped(reason.to_string()))?;
        let Shared { case, prepared } = &*self.shared;
        let prepared = prepared.get_or_init(|| {
            let inputs = case.inputs()?;
            let expected =
                if case.is_huge { Expected::sampled_rows(&inputs) } else { Expected::all_rows(&inputs) };
            Ok((inputs, expected))
        });
        let (inputs, expected) = prepared.as_ref().map_err(Clone::clone)?;
        body(inputs, expected).map_err(|stop| match stop {
            Stop::Failed(reason) => {
                let (problem, sms) = (describe(&inputs.problem), case.sm_count);
                Stop::Failed(format!(
                    "{reason}\n  config: {config}, planned for {sms} SMs\n  problem: {problem}"
                ))
            }
            skipped => skipped,
        })
    }

    fn run_small(
        &self,
        backend: &dyn Backend,
        inputs: &Inputs,
        expected: &Expected,
    ) -> Result<Accuracy, Stop> {
        let (case, config, program) = (&self.shared.case, self.config()?, self.program()?);
        let (out, accuracy) = check_all_rows(backend, &program, inputs, expected)?;
        let same_bits = |program: &Program, inputs: &Inputs, what: &str| {
            let other = output(backend, program, inputs, 1).map_err(|stop| stop.during(what))?;
            expected.check(&other, None).map_err(|mismatch| Stop::from(mismatch).during(what))?;
            (other == out).then_some(()).ok_or_else(|| Stop::Failed(format!("{what} gives other bits")))
        };
        same_bits(&program, inputs, "a second run (with the next seed, and no statistics)")?;
        if let Some(twin) = &case.twin {
            same_bits(
                &kernels::program(&twin.build()?, config, &case.target(self.arch))?,
                inputs,
                "the call with no mask",
            )?;
        }
        if case.also_prepared {
            let target = case.target(self.arch);
            let inputs =
                with_prepared_mask(backend, inputs, &target).map_err(|stop| stop.during("the scan"))?;
            same_bits(&kernels::program(&inputs.problem, config, &target)?, &inputs, "the prepared call")?;
        }
        if let Some(target) = backend.hardware() {
            let program = kernels::program(&inputs.problem, config, &target)?;
            check_all_rows(backend, &program, inputs, expected)
                .map_err(|stop| stop.during("the plan for all SMs"))?;
        }
        Ok(accuracy)
    }
}

impl Stop {
    fn during(self, what: &str) -> Self {
        match self {
            Self::Failed(reason) => Self::Failed(format!("in {what}: {reason}")),
            skipped => skipped,
        }
    }
}

fn output(backend: &dyn Backend, program: &Program, inputs: &Inputs, seed: u64) -> Result<Vec<u8>, Stop> {
    let fetch = [(Role::Out, 0..inputs.problem.out.span_bytes())];
    Ok(backend.run(&Call { program, inputs, with_stats: false, seed, fetch: &fetch })?.concat())
}

fn with_prepared_mask(backend: &dyn Backend, inputs: &Inputs, target: &Target) -> Result<Inputs, Stop> {
    let program = &kernels::scan_program(&inputs.problem, target)?;
    let fetch = [(Role::Workspace, 0..program.workspace_bytes)];
    let summary = backend.run(&Call { program, inputs, with_stats: false, seed: 2, fetch: &fetch })?.concat();
    let problem = Problem { mask_prepared: true, ..inputs.problem };
    Ok(Inputs { problem, mask_summary: Some(summary), ..inputs.clone() })
}

fn check_all_rows(
    backend: &dyn Backend,
    program: &Program,
    inputs: &Inputs,
    expected: &Expected,
) -> Result<(Vec<u8>, Accuracy), Stop> {
    let problem = &inputs.problem;
    let fetch = [(Role::Out, 0..problem.out.span_bytes()), (Role::Stats, 0..problem.stats_bytes())];
    let mut fetched = backend.run(&Call { program, inputs, with_stats: true, seed: 0, fetch: &fetch })?;
    let accuracy = expected.check(&fetched[0], Some(&fetched[1]))?;
    check_gaps(&problem.out, &fetched[0])?;
    Ok((fetched.swap_remove(0), accuracy))
}

fn check_sampled_rows(
    backend: &dyn Backend,
    program: &Program,
    inputs: &Inputs,
    expected: &Expected,
) -> Result<Accuracy, Stop> {
    let layout = &inputs.problem.out;
    if layout.span_bytes() < 1 << 28 {
        return Ok(expected.check(&output(backend, program, inputs, 0)?, None)?);
    }
    let fetch: Vec<_> = expected.rows().map(|row| (Role::Out, row_bytes(layout, row))).collect();
    let fetched = backend.run(&Call { program, inputs, with_stats: false, seed: 0, fetch: &fetch })?;
    Ok(expected.check_rows(fetched.iter().map(|bytes| decode_row(layout, bytes).collect()))?)
}

/// What lies between the output's elements belongs to someone else.
fn check_gaps(layout: &Layout, span: &[u8]) -> Result<(), Mismatch> {
    let mut gaps = span.to_vec();
    for row in rows(layout).filter(|_| !layout.is_empty()) {
        let Range { start, end } = row_bytes(layout, row);
        for element in gaps[start as usize..end as usize].chunks_mut(layout.byte_strides()[3] as usize) {
            element[..layout.dtype.bytes() as usize].fill(POISON);
        }
    }
    let written = gaps.iter().position(|&byte| byte != POISON);
    written.map_or(Ok(()), |at| {
        Err(Mismatch(format!("byte {at} of the output is written, but is in no element")))
    })
}

fn describe(problem: &Problem) -> String {
    let tensors = [("q", problem.q), ("k", problem.k), ("v", problem.v), ("out", problem.out)];
    let tensors = tensors.into_iter().chain(problem.mask.map(|mask| ("mask", mask)));
    let lines = tensors.map(|(name, Layout { dtype, sizes, strides, alignment })| {
        format!("\n    {name}: {dtype} {sizes:?}, strides {strides:?}, aligned to {alignment}")
    });
    let Problem { rules, scale, softcap, .. } = problem;
    format!("scale {scale}, softcap {softcap:?}, {rules:?}{}", lines.collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{problem::DType, verify::HostTensor};

    #[test]
    fn a_store_between_rows_is_found() {
        let layout = Layout::new(DType::F16, [1, 1, 2, 3], [0, 0, 5, 1], 16);
        let mut span = HostTensor::from_fn(layout, |_| 1.0).period().to_vec();
        assert!(check_gaps(&layout, &span).is_ok());
        span[6] = 0;
        assert!(check_gaps(&layout, &span).unwrap_err().0.starts_with("byte 6"));
    }

    #[test]
    fn every_family_reads_a_summary_in_the_prepared_cases() {
        let mut families = HashSet::new();
        for check in Check::all(Arch::SM_90).unwrap().iter().filter(|it| it.shared.case.also_prepared) {
            let scans = check.program().unwrap().launches().any(|it| it.kernel.name == "scan_mask");
            assert!(scans, "{} would ignore its summary", check.name());
            families.insert(check.config().unwrap().family().name());
        }
        assert_eq!(families.len(), kernels::families().len());
    }

    #[test]
    fn no_two_checks_share_a_name() {
        let checks = Check::all(Arch::SM_90).unwrap();
        assert_eq!(checks.iter().map(Check::name).collect::<HashSet<_>>().len(), checks.len());
    }
}
