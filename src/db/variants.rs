//! The few kernels that dispatch picks from for a [`Part`] of a kind.

use std::{cmp::Reverse, sync::Arc};

use foldhash::{HashMap, HashSet};

use super::Choice;
use crate::{
    arch::Target,
    kernels::{self, Config, estimate},
    plan::{Kernel, Launch, Program},
    problem::Problem,
};

/// A config earns its kernels only where the others are estimated to take this much longer.
const WORTH_A_COMPILE: f32 = 1.03;
/// And this many microseconds, but in single steps. A program replays thousands of those with no launch between.
const LEAST_SAVING_US: f32 = 1.0;

/// A config, with a call that shows which kernels it has in the set.
#[derive(Clone, Debug)]
pub struct Variant {
    pub problem: Problem,
    pub config: Config,
    pub program: Arc<Program>,
}

#[derive(Debug, Default)]
pub struct Variants {
    list: Vec<Variant>,
    /// With each number of splits.
    configs: Vec<Config>,
    kernels: HashSet<Kernel>,
}

impl Variants {
    pub fn iter(&self) -> impl Iterator<Item = &Variant> {
        self.list.iter()
    }

    pub fn has_kernels_of(&self, program: &Program) -> bool {
        program.launches().all(|launch| self.kernels.contains(&launch.kernel))
    }

    /// It is left out if it has no new config or kernel.
    pub fn add(&mut self, variant: Variant) {
        if !self.configs.contains(&variant.config) || !self.has_kernels_of(&variant.program) {
            let splits = variant.config.family().with_other_splits(&variant.config);
            for config in splits.into_iter().map(|it| it.with_repack(variant.config.repacks())) {
                self.configs.extend((!self.configs.contains(&config)).then_some(config));
            }
            self.kernels.extend(variant.program.launches().map(|launch| launch.kernel.clone()));
            self.list.push(variant);
        }
    }

    /// Adds those of the choices for the probes that nothing here stands in for. Measured ones are considered
    /// first, and then those whose kernels the most probes want. It leaves first what the first probes want.
    pub fn add_worthwhile(&mut self, mut wishes: Vec<(Problem, Choice)>, target: &Target) {
        fn kernels(choice: &Choice) -> Vec<&Kernel> {
            choice.program.launches().map(|launch| &launch.kernel).collect()
        }
        let mut first_wanted = HashMap::default();
        for (place, (_, choice)) in wishes.iter().enumerate().rev() {
            first_wanted.extend(kernels(choice).into_iter().map(|kernel| (kernel.clone(), place)));
        }
        let mut votes = HashMap::<_, usize>::default();
        wishes.iter().for_each(|(_, choice)| *votes.entry(kernels(choice)).or_default() += 1);
        let votes: Vec<_> = wishes.iter().map(|(_, choice)| votes[&kernels(choice)]).collect();
        let mut votes = votes.into_iter();
        wishes.sort_by_cached_key(|(_, choice)| (choice.origin.source(), Reverse(votes.next())));

        for (problem, Choice { config, program, .. }) in wishes {
            let is_spared = !self.has_kernels_of(&program)
                && self
                    .stand_in(&problem, &config, target)
                    .is_some_and(|it| is_as_good(&it, &config, target));
            if !is_spared {
                self.add(Variant { problem, config, program });
            }
        }
        let place = |launch: &Launch| first_wanted.get(&launch.kernel).copied().unwrap_or(usize::MAX);
        self.list.sort_by_cached_key(|variant| variant.program.launches().map(place).max());
    }

    /// The config of the same family that comes nearest to `wanted` with the kernels here.
    pub fn stand_in(&self, problem: &Problem, wanted: &Config, target: &Target) -> Option<Variant> {
        let mut alike: Vec<_> =
            self.configs.iter().filter_map(|it| Some((it, it.knobs_apart(wanted)?))).collect();
        alike.sort_by_cached_key(|&(config, knobs_apart)| {
            let estimate = estimate(problem, config, target);
            (
                config.unlikeness(wanted, estimate.is_some()),
                estimate.map(f32::to_bits),
                knobs_apart,
                config.values(),
            )
        });
        self.first_at_hand(problem, alike.into_iter().map(|(config, _)| config), target)
    }

    /// Of any family, the config that is estimated fastest with the kernels here.
    pub fn fastest(&self, problem: &Problem, target: &Target) -> Option<Variant> {
        let mut timed: Vec<_> =
            self.configs.iter().filter_map(|it| Some((it, estimate(problem, it, target)?))).collect();
        timed.sort_by_key(|(_, us)| us.to_bits());
        self.first_at_hand(problem, timed.into_iter().map(|(config, _)| config), target)
    }

    fn first_at_hand<'a>(
        &self,
        problem: &Problem,
        mut configs: impl Iterator<Item = &'a Config>,
        target: &Target,
    ) -> Option<Variant> {
        configs.find_map(|config| {
            let program =
                kernels::program(problem, config, target).ok().filter(|it| self.has_kernels_of(it))?;
            Some(Variant { problem: *problem, config: config.clone(), program: Arc::new(program) })
        })
    }
}

fn is_as_good(Variant { problem, config, .. }: &Variant, wanted: &Config, target: &Target) -> bool {
    let estimates = estimate(problem, config, target).zip(estimate(problem, wanted, target));
    let slack = if problem.options.has_single_steps() { 0.0 } else { LEAST_SAVING_US };
    config.unlikeness(wanted, estimates.is_some()) == 0
        && estimates.is_none_or(|(ours, theirs)| ours <= (WORTH_A_COMPILE * theirs).max(theirs + slack))
}
