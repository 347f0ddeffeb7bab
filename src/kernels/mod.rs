//! The kernel families: what each serves, its search space, and the steps of a call.

mod append;
mod arguments;
mod backward;
mod config;
mod decode;
mod estimate;
mod fp32;
mod functions;
mod hopper;
mod invariant;
mod latent;
mod mask;
mod merge;
mod packed;
mod portable;
mod portions;
mod repack;
mod schedule;
mod splits;
mod warp_estimate;
mod warp_kernel;

pub use config::{Config, Knob};
pub use mask::{is_worth_scanning, needs_scan, scan_program};
pub use merge::{merge_program, merge_programs};
pub use repack::{Repacked, is_awkward};
pub use schedule::{is_decoding, schedule_program, usual_rows};

use crate::{
    arch::Target,
    error::{Result, ensure, error, suggestion},
    plan::{Program, Step},
    problem::{Operand, Problem},
};

/// A way to compute attention. Only `supports` is asked about unsupported problems, and about forward ones with no
/// queries.
pub trait Family: Sync {
    fn name(&self) -> &'static str;

    fn knobs(&self) -> &'static [Knob];

    /// The knobs that may change the time by more than a few percent: first those that its
    /// [`estimate`](Self::estimate) knows nothing of, and then those that it accounts for.
    fn decisive_knobs(&self) -> [&'static [&'static str]; 2];

    /// Whether it computes gradients. It is asked only about problems of its own direction.
    fn is_backward(&self) -> bool {
        false
    }

    /// What a caller who asks for this family gets for the gradients.
    fn for_backward(&self) -> &'static dyn Family {
        &backward::PortableBackward
    }

    /// Whether it is far ahead on large problems, so that another's win holds only close to its shape.
    fn is_fastest_at_scale(&self) -> bool {
        false
    }

    /// Whether it is so far ahead of warp products on this problem that those need not be timed.
    fn is_far_ahead(&self, _problem: &Problem, _target: &Target) -> bool {
        false
    }

    /// Whether its rule of thumb is so close to tuning that only a very near shape's record is better.
    fn has_close_rule_of_thumb(&self) -> bool {
        false
    }

    /// Whether a shipped record of this config serves other shapes too, though that may take a compile.
    fn serves_other_shapes(&self, _config: &Config) -> bool {
        true
    }

    /// An `Unsupported` error with the reason, if no config could serve the problem.
    fn supports(&self, problem: &Problem, target: &Target) -> Result<()>;

    /// The rule of thumb: a config that is legal for the problem.
    fn default_config(&self, problem: &Problem, target: &Target) -> Config;

    /// Whether the rule of thumb prefers this family to those after it in [`families`].
    fn suits(&self, _problem: &Problem, _target: &Target) -> bool {
        true
    }

    /// About how many microseconds a config takes, if the family can tell. Lookup asks it of configs
    /// that were measured on other shapes, and may be illegal on this one.
    fn estimate(&self, _problem: &Problem, _config: &Config, _target: &Target) -> Option<f32> {
        None
    }

    /// The config with each usual number of splits, which takes no other kernel.
    fn with_other_splits(&self, config: &Config) -> Vec<Config> {
        vec![config.clone()]
    }

    /// The configs worth timing. Illegal ones are dropped afterwards.
    fn search_space(&self, problem: &Problem, target: &Target) -> Vec<Config>;

    /// The steps of a call, or an `Unsupported` error that says why the config is illegal.
    fn program(&self, problem: &Problem, config: &Config, target: &Target) -> Result<Program>;
}

/// Every family, in the order that the rule of thumb considers them.
pub fn families() -> &'static [&'static dyn Family] {
    &[
        &latent::Latent,
        &decode::Decode,
        &hopper::Hopper,
        &fp32::HopperFp32,
        &portable::Portable,
        &backward::HopperBackward,
        &backward::HopperFp32Backward,
        &backward::PortableBackward,
    ]
}

/// The families of the problem's direction, forward or backward.
pub fn families_for(problem: &Problem) -> impl Iterator<Item = &'static dyn Family> + Clone + use<> {
    let backward = problem.is_backward();
    families().iter().copied().filter(move |family| family.is_backward() == backward)
}

/// Whether some family that serves the problem [is far ahead](Family::is_far_ahead) on it.
fn has_clear_leader(problem: &Problem, target: &Target) -> bool {
    families_for(problem).any(|it| it.supports(problem, target).is_ok() && it.is_far_ahead(problem, target))
}

/// Like [`family`], but for a backward problem the name of a forward family stands for its counterpart.
pub fn family_for(name: &str, problem: &Problem) -> Result<&'static dyn Family> {
    let named = family(name)?;
    let found = if named.is_backward() || !problem.is_backward() { named } else { named.for_backward() };
    check_direction(found, problem)?;
    Ok(found)
}

fn check_direction(family: &dyn Family, problem: &Problem) -> Result<()> {
    let direction = if problem.is_backward() { "backward" } else { "forward" };
    let fits = family.is_backward() == problem.is_backward();
    ensure!(fits, Unsupported, "{} serves no {direction} problems", family.name());
    Ok(())
}

pub fn family(name: &str) -> Result<&'static dyn Family> {
    families().iter().copied().find(|family| family.name() == name).ok_or_else(|| {
        let names: Vec<_> = families().iter().map(|family| family.name()).collect();
        error!(Invalid, "unknown kernel family `{name}`; {}", suggestion(name, &names))
    })
}

/// The steps that solve `problem` under `config`. This is the one check of a config's legality.
pub fn program(problem: &Problem, config: &Config, target: &Target) -> Result<Program> {
    check_direction(config.family(), problem)?;
    if let Some(repacked) = repacked_by(config, problem) {
        return Ok(repacked.around(program(&repacked.problem, &config.with_repack(false), target)?, target));
    }
    if let Some(cached) = as_cache_for(config.family(), problem, target) {
        return program(&cached, config, target);
    }
    let mut program = append::before(problem, target, |problem| {
        if is_empty(problem) {
            return Ok(Program::default());
        }
        config.family().supports(problem, target)?;
        config.family().program(problem, config, target)
    })?;
    if let Some(layout) = problem.layout(Operand::MaxScores) {
        // Kernels only raise them.
        let (words, value) = (layout.span_bytes() / 4, f32::NEG_INFINITY.to_bits());
        program.steps.insert(0, Step::Fill { at: Operand::MaxScores.into(), words, value });
    }
    program.steps.splice(0..0, functions::clear_table_grads(problem));
    backward::add_weights(problem, target, &mut program)?;
    Ok(program)
}

/// The call on a cache that `family` serves in place of an invariant one, if it does.
pub fn as_cache_for(family: &dyn Family, problem: &Problem, target: &Target) -> Option<Problem> {
    invariant::as_cache(problem, target).filter(|cached| family.supports(cached, target).is_ok())
}

fn repacked_by(config: &Config, problem: &Problem) -> Option<Repacked> {
    config.repacks().then(|| Repacked::of(problem))?
}

/// The problem's repacked form, if the rule of thumb takes that. It must if `family` serves no other.
pub fn usually_repacked(problem: &Problem, family: Option<&dyn Family>, target: &Target) -> Option<Repacked> {
    let is_served = |problem: &Problem| family.is_none_or(|it| it.supports(problem, target).is_ok());
    Repacked::of(problem)
        .filter(|it| is_served(&it.problem) && (!is_served(problem) || it.pays(problem, target)))
}

/// Whether there is nothing for a family to do. Backward may have zeros to write even with no queries.
fn is_empty(problem: &Problem) -> bool {
    problem.rows() == 0 && !problem.is_backward()
}

/// What dispatch uses when no measurement applies.
pub fn default_config(problem: &Problem, target: &Target) -> Result<Config> {
    default_config_of(problem, None, target)
}

/// The default of the family that suits the tensors as they lie.
fn first_default(problem: &Problem, target: &Target) -> Result<Config> {
    if is_empty(problem) {
        return Config::from_names(decode::Decode.name(), []);
    }
    let able = || families_for(problem).filter(|family| family.supports(problem, target).is_ok());
    match able().find(|family| family.suits(problem, target)).or_else(|| able().next()) {
        Some(family) => Ok(family.default_config(problem, target)),
        None => {
            let reasons = families_for(problem).filter_map(|family| family.supports(problem, target).err());
            let reasons: Vec<_> = reasons.map(|reason| reason.to_string()).collect();
            Err(error!(Unsupported, "no kernel serves this problem: {}", reasons.join("; ")))
        }
    }
}

/// The call less its leave to round to fp8, if the rule of thumb makes no use of that.
pub fn usually_unrounded(problem: &Problem, family: Option<&dyn Family>, target: &Target) -> Option<Problem> {
    let plain = problem.options.allow_fp8.then(|| problem.changed(|it| it.allow_fp8 = false).ok())??;
    let [allowed, usual] = [problem, &plain].map(|it| default_config_of(it, family, target).ok());
    (allowed == usual).then_some(plain)
}

/// [`default_config`], from `family` if one is named.
pub fn default_config_of(problem: &Problem, family: Option<&dyn Family>, target: &Target) -> Result<Config> {
    if let Some(repacked) = usually_repacked(problem, family, target) {
        return Ok(default_config_of(&repacked.problem, family, target)?.with_repack(true));
    }
    if let Some(cached) = as_cache_for(family.unwrap_or(&decode::Decode), problem, target) {
        return default_config_of(&cached, family, target);
    }
    match family {
        Some(family) if problem.rows() > 0 => {
            family.supports(problem, target)?;
            Ok(family.default_config(problem, target))
        }
        _ => first_default(problem, target),
    }
}

/// [`Family::estimate`], for any problem.
pub fn estimate(problem: &Problem, config: &Config, target: &Target) -> Option<f32> {
    if let Some(repacked) = repacked_by(config, problem) {
        let of_family = estimate(&repacked.problem, &config.with_repack(false), target)?;
        return Some(of_family + repacked.microseconds(target));
    }
    if let Some(cached) = as_cache_for(config.family(), problem, target) {
        return estimate(&cached, config, target);
    }
    let family = config.family();
    let is_served = !is_empty(problem) && family.supports(problem, target).is_ok();
    is_served.then(|| family.estimate(problem, config, target))?
}

/// Every legal config worth timing, of every family, with the default first.
pub fn candidates(problem: &Problem, target: &Target) -> Result<Vec<Config>> {
    let mut found = vec![default_config(problem, target)?];
    for family in families_for(problem) {
        let served = &as_cache_for(family, problem, target).unwrap_or(*problem);
        if is_empty(served) || family.supports(served, target).is_err() {
            continue;
        }
        let own_default = family.default_config(served, target);
        for config in [own_default].into_iter().chain(family.search_space(served, target)) {
            if !found.contains(&config) && family.program(served, &config, target).is_ok() {
                found.push(config);
            }
        }
    }
    if let Some(repacked) = Repacked::of(problem) {
        let configs = candidates(&repacked.problem, target)?.into_iter().map(|it| it.with_repack(true));
        let usual = found[0].clone();
        found.extend(configs.filter(|config| *config != usual));
    }
    Ok(found)
}
