//! A case under one config, and all that is asked of it.

use std::sync::{Arc, OnceLock};

use rayon::prelude::*;

use super::{
    case::Case,
    cases,
    expected::Expected,
    inputs::Inputs,
    isolation,
    output::Accuracy,
    run::{Backend, Runner, Stop, forward_program},
};
use crate::{
    arch::Arch,
    error::Result,
    kernels::{self, Config, Repacked},
    plan::{Program, distinct_launches},
};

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
    /// Each case under each family that supports it, features in pairs, a sample of each search space, and the
    /// shipped winners.
    pub fn all(arch: Arch) -> Result<Vec<Self>> {
        let mut checks = Vec::new();
        for case in cases::all() {
            let (problem, target) = (case.problem()?, case.target(arch));
            let able = kernels::families_for(&problem)
                .filter(|it| problem.rows() > 0 && it.supports(&problem, &target).is_ok());
            let served = |family| kernels::as_cache_for(family, &problem, &target).unwrap_or(problem);
            let mut configs: Vec<_> =
                able.map(|family| Ok(family.default_config(&served(family), &target))).collect();
            if configs.is_empty() {
                configs.push(kernels::default_config(&problem, &target));
            }
            checks.extend(Self::repacked(arch, &case)?);
            checks.extend(Self::scanned_too(arch, case, configs)?);
        }
        for (case, config) in cases::pairs(arch).into_iter().chain(cases::split_keys(arch)?) {
            checks.extend(Self::repacked(arch, &case)?);
            checks.extend(Self::scanned_too(arch, case, vec![Ok(config)])?);
        }
        let chosen = cases::covering_sample(arch)?
            .into_iter()
            .chain(cases::winners(arch)?)
            .chain(cases::in_one_pass()?)
            .chain(cases::quantised(arch)?);
        checks.extend(chosen.flat_map(|(case, config)| Self::of(arch, case, [Ok(config)])));
        Ok(checks)
    }

    /// The case with its awkward tensors repacked, if it has any, under the default for what it then is.
    fn repacked(arch: Arch, case: &Case) -> Result<Option<Self>> {
        let Some(repacked) = Repacked::of(&case.problem()?) else { return Ok(None) };
        let config = kernels::default_config(&repacked.problem, &case.target(arch))?.with_repack(true);
        Ok(Self::of(arch, case.clone().named(format!("{}::repacked", case.name)), [Ok(config)]).next())
    }

    fn scanned_too(arch: Arch, case: Case, configs: Vec<Result<Config>>) -> Result<Vec<Self>> {
        let has_mask = case.problem()?.mask.is_some();
        let scanning: Vec<_> =
            configs.iter().flatten().filter(|_| has_mask).filter_map(with_scan).map(Ok).collect();
        let scanned = case.clone().named(format!("{}::scanned", case.name));
        Ok(Self::of(arch, scanned, scanning).chain(Self::of(arch, case, configs)).collect())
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

    /// Its own, and the forward one that a backward check runs first. Running it reports any that is missing.
    pub fn programs(&self) -> impl Iterator<Item = Program> + use<> {
        let case = &self.shared.case;
        let forward = case.problem().and_then(|problem| forward_program(&problem, &case.target(self.arch)));
        self.program().into_iter().chain(forward.into_iter().flatten())
    }

    pub fn program(&self) -> Result<Program> {
        kernels::program(&self.shared.case.problem()?, self.config()?, &self.shared.case.target(self.arch))
    }

    /// Compiles all that these checks launch, side by side. A kernel that fails will fail its checks.
    pub fn compile_all<'a>(checks: impl IntoIterator<Item = &'a Self>, backend: &dyn Backend) -> usize {
        let programs: Vec<_> = checks.into_iter().flat_map(Self::programs).collect();
        let launches = distinct_launches(&programs);
        launches.par_iter().with_max_len(1).for_each(|launch| drop(backend.compile(launch)));
        launches.len()
    }

    /// Call it from outside rayon's pool: it may wait for another check's reference.
    pub fn run(&self, backend: &dyn Backend) -> Result<Accuracy, Stop> {
        self.in_context(|inputs, expected| match (self.is_huge(), backend.hardware()) {
            (false, _) => self.run_small(backend, inputs, expected),
            (true, None) => Err(Stop::Skipped("too large to simulate".to_owned())),
            (true, Some(target)) => {
                Runner { target, ..self.runner(backend)? }.check_sampled_rows(inputs, expected)
            }
        })
    }

    /// Checks that two backends give the same outputs, but for rounding.
    pub fn compare(&self, first: &dyn Backend, second: &dyn Backend) -> Result<Accuracy, Stop> {
        self.in_context(|inputs, expected| {
            let spans = |backend| self.runner(backend)?.outputs(inputs, expected, 0);
            let pairs = expected.outputs().iter().zip(spans(first)?.into_iter().zip(spans(second)?));
            Ok(Accuracy::worst_of(pairs.map(|(output, spans)| output.check_agreement(&spans.0, &spans.1)))?)
        })
    }

    fn runner<'a>(&'a self, backend: &'a dyn Backend) -> Result<Runner<'a>> {
        Ok(Runner { backend, config: self.config()?, target: self.shared.case.target(self.arch) })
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
                let (problem, sms) = (&inputs.problem, case.sm_count);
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
        let (case, runner) = (&self.shared.case, self.runner(backend)?);
        let (first, accuracy) = runner.check_all_rows(inputs, expected)?;
        let same_bits = |inputs: &Inputs, what: &str| {
            let again = runner.outputs(inputs, expected, 1).map_err(|stop| stop.during(what))?;
            expected.check(&again).map_err(|mismatch| Stop::from(mismatch).during(what))?;
            let mut pairs = expected.outputs().iter().zip(first.iter().zip(&again));
            match pairs.find(|(output, (first, again))| output.repeats && first != again) {
                Some((output, _)) => {
                    Err(Stop::Failed(format!("{what} gives {:?} other bits", output.operand)))
                }
                None => Ok(()),
            }
        };
        // Simulating every backward call twice would take too long.
        if backend.hardware().is_some() || expected.outputs().iter().all(|output| output.repeats) {
            same_bits(inputs, "a second run (with the next seed, and no optional outputs)")?;
        }
        if let Some(twin) = &case.twin {
            same_bits(&inputs.for_problem(twin.build()?), "the call with no mask")?;
        }
        if case.also_prepared {
            let prepared = runner.prepared(inputs).map_err(|stop| stop.during("the preparing"))?;
            same_bits(&prepared, "the prepared call")?;
        }
        if case.also_disturbed {
            let again = runner.outputs(&isolation::disturbed(inputs), expected, 1)?;
            isolation::check(&inputs.problem, &expected.outputs()[0], &first[0], &again[0])?;
        }
        if let Some(target) = backend.hardware() {
            let checked = Runner { target, ..runner }.check_all_rows(inputs, expected);
            checked.map_err(|stop| stop.during("the plan for all SMs"))?;
        }
        Ok(accuracy)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn every_family_reads_what_the_prepared_cases_prepare() {
        let mut families = HashSet::new();
        let checks = Check::all(Arch::SM_90).unwrap();
        for check in checks.iter().filter(|it| it.shared.case.also_prepared && it.config.is_ok()) {
            let prepares = |it: &crate::plan::Launch| ["scan_mask", "list_spans"].contains(&it.kernel.name);
            assert!(check.program().unwrap().launches().any(prepares), "{} would ignore it", check.name());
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
