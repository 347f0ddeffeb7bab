//! Chooses a problem's config: measured for it, measured for a like one, or by rule of thumb.

use std::{
    fmt,
    hash::BuildHasher,
    iter,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use foldhash::{HashMap, fast::FixedState};

use super::{
    Database, Record,
    borrow::{self, Entry},
    shape::{Regime, Shape},
};
use crate::{
    arch::Target,
    error::Result,
    kernels::{self, Config, Family},
    plan::{Launch, Program},
    problem::Problem,
};

/// The memo holds this many choices, each problem in the one slot that its hash names.
const MEMO_SLOTS: usize = 4096;

/// Where a config was found. Earlier sources win over later ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Source {
    /// The user's tuning database.
    User,
    /// The records of a bundle.
    Bundle,
    /// The measurements that ship with this crate.
    Shipped,
    /// No measurement applied.
    RuleOfThumb,
}

impl fmt::Display for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::User => "the user's database",
            Self::Bundle => "the bundle",
            Self::Shipped => "the shipped database",
            Self::RuleOfThumb => "the rule of thumb",
        })
    }
}

/// Why a plan has its config. `Display` says so in one line.
#[derive(Clone, Debug)]
pub struct Origin {
    source: Source,
    exact: bool,
    pub(crate) record: Option<Arc<Record>>,
}

impl Origin {
    /// Where the config was found.
    pub fn source(&self) -> Source {
        self.source
    }

    /// Whether it was measured on this very shape, and not borrowed from a near one.
    pub fn is_exact(&self) -> bool {
        self.exact
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let record = match (&self.record, self.source) {
            (Some(record), _) => record,
            (None, Source::Bundle) => return write!(formatter, "the bundle: packed with no measurement"),
            (None, source) => return source.fmt(formatter),
        };
        let Record { workload, time_us, measured_on, .. } = &**record;
        let shape = match (self.exact, workload.mask.tensor) {
            (true, None) => "this shape".to_owned(),
            // Dispatch does not see what a mask holds, so that may have been another pattern.
            (true, Some(tensor)) => format!("this shape, under the mask {tensor}"),
            (false, _) => format!("the nearest shape, {workload}"),
        };
        write!(formatter, "{}: {shape}, {time_us:.1} µs on {}", self.source, measured_on.gpu)
    }
}

/// A config that is legal for its problem, and the steps that prove it.
#[derive(Debug)]
pub struct Choice {
    pub config: Config,
    pub origin: Origin,
    pub program: Arc<Program>,
}

/// A problem that a bundle was packed for.
struct Packed {
    problem: Problem,
    shape: Shape,
    config: Config,
}

struct Remembered {
    problem: Problem,
    family: Option<&'static str>,
    choice: Arc<Choice>,
}

/// The records that apply to one GPU.
pub struct Dispatcher {
    target: Target,
    regimes: HashMap<Regime, Vec<Entry>>,
    packed: HashMap<Regime, Vec<Packed>>,
    memo: Box<[Mutex<Option<Box<Remembered>>>]>,
}

impl Dispatcher {
    /// `gpu` is the device's name, where there is a device. Unusable records are skipped with a warning.
    pub fn new<'a>(
        target: Target,
        gpu: Option<&str>,
        databases: impl IntoIterator<Item = (Source, &'a Database)>,
    ) -> Self {
        let mut regimes = HashMap::<_, Vec<_>>::default();
        for (source, database) in databases {
            // People edit this one, and a knob may be misspelt beyond recognition.
            if source == Source::User {
                for knob in database.retired_knobs() {
                    tracing::warn!("ignoring `{knob}` in {source}, as this release has no such knob");
                }
            }
            for record in database.0.values().filter(|record| record.measured_on.arch == target.arch) {
                match Entry::new(record, source, &target, gpu) {
                    Ok(entry) => regimes.entry(entry.shape.regime).or_default().push(entry),
                    Err(reason) => {
                        tracing::warn!("skipping the record of {} in {source}: {reason}", record.workload)
                    }
                }
            }
        }
        let memo = (0..MEMO_SLOTS).map(|_| Mutex::default()).collect();
        Self { target, regimes, packed: HashMap::default(), memo }
    }

    /// Adds the problems that a bundle was packed for, with the config of each. Only the user's and the
    /// bundle's own measurements of such a problem come before that config.
    #[must_use]
    pub fn with_packed(mut self, packed: impl IntoIterator<Item = (Problem, Config)>) -> Self {
        for (problem, config) in packed {
            let shape = Shape::of(&problem, &self.target);
            self.packed.entry(shape.regime).or_default().push(Packed { problem, shape, config });
        }
        self
    }

    /// The best choice, from `family` if one is named.
    pub fn lookup(&self, problem: &Problem, family: Option<&'static dyn Family>) -> Result<Arc<Choice>> {
        let name = family.map(Family::name);
        let is_same = |known: &&Remembered| known.problem == *problem && known.family == name;
        if let Some(known) = self.slot(problem, name).as_deref().filter(is_same) {
            return Ok(known.choice.clone());
        }
        let measured = self.measured(problem, family).next();
        let is_own = |choice: &Choice| choice.origin.exact && choice.origin.source <= Source::Bundle;
        let best = match measured {
            Some(choice) if is_own(&choice) => Some(choice),
            _ => self.packed_for(problem, family).or(measured),
        };
        Ok(self.remember(problem, name, best.map_or_else(|| self.rule_of_thumb(problem, family), Ok)?))
    }

    /// The best choice whose kernels can be had, which [`lookup`](Self::lookup) then gives too. After
    /// the usual ones it tries the configs that were packed for problems of like regime, nearest first.
    pub fn settle(
        &self,
        problem: &Problem,
        family: Option<&'static dyn Family>,
        is_at_hand: impl Fn(&Launch) -> bool,
    ) -> Option<Arc<Choice>> {
        let shape = Shape::of(problem, &self.target);
        let mut alike: Vec<_> = self.packed.get(&shape.regime).into_iter().flatten().collect();
        alike.sort_by_key(|packed| shape.distance(&packed.shape).to_bits());
        let alike = alike.into_iter().filter_map(|packed| self.as_packed(problem, family, packed));
        let mut choices = self.choices(problem, family).chain(alike);
        let choice = choices.find(|choice| choice.program.launches().all(&is_at_hand))?;
        Some(self.remember(problem, family.map(Family::name), choice))
    }

    /// Every choice that records or the rule of thumb give, the best first.
    pub fn choices(
        &self,
        problem: &Problem,
        family: Option<&'static dyn Family>,
    ) -> impl Iterator<Item = Choice> {
        self.measured(problem, family).chain(self.rule_of_thumb(problem, family))
    }

    fn slot(&self, problem: &Problem, family: Option<&str>) -> MutexGuard<'_, Option<Box<Remembered>>> {
        let hash = FixedState::default().hash_one((problem, family));
        self.memo[hash as usize % MEMO_SLOTS].lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn remember(&self, problem: &Problem, family: Option<&'static str>, choice: Choice) -> Arc<Choice> {
        let choice = Arc::new(choice);
        let remembered = Remembered { problem: *problem, family, choice: choice.clone() };
        *self.slot(problem, family) = Some(Box::new(remembered));
        choice
    }

    /// The config that was packed for this shape, if the problem needs the same kernels under it.
    fn packed_for(&self, problem: &Problem, family: Option<&'static dyn Family>) -> Option<Choice> {
        let shape = Shape::of(problem, &self.target);
        let alike = self.packed.get(&shape.regime)?.iter();
        alike.filter(|packed| shape.is_exactly(&packed.shape)).find_map(|packed| {
            let theirs = kernels::program(&packed.problem, &packed.config, &self.target).ok()?;
            let is_packed = |ours: &Launch| theirs.launches().any(|launch| launch.kernel == ours.kernel);
            self.as_packed(problem, family, packed).filter(|choice| choice.program.launches().all(is_packed))
        })
    }

    fn as_packed(
        &self,
        problem: &Problem,
        family: Option<&'static dyn Family>,
        Packed { config, .. }: &Packed,
    ) -> Option<Choice> {
        if family.is_some_and(|family| family.name() != config.family().name()) {
            return None;
        }
        let program = Arc::new(kernels::program(problem, config, &self.target).ok()?);
        let origin = Origin { source: Source::Bundle, exact: false, record: None };
        Some(Choice { config: config.clone(), origin, program })
    }

    /// A problem that is worth repacking takes only its own and like records as they are. After those it borrows
    /// from what it becomes.
    fn measured(
        &self,
        problem: &Problem,
        family: Option<&'static dyn Family>,
    ) -> impl Iterator<Item = Choice> {
        let repacked = kernels::usually_repacked(problem, family, &self.target).map(|it| it.problem);
        let takes_all = repacked.is_none();
        let own =
            self.ranked(*problem, family).filter(move |(entry, _)| takes_all || entry.shape.is_hampered);
        let of_repacked = repacked.into_iter().flat_map(move |it| self.ranked(it, family));
        let own = own.map(|(entry, exact)| (entry, exact, entry.config.clone()));
        let of_repacked = of_repacked.map(|(entry, _)| (entry, false, entry.config.with_repack(true)));
        own.chain(of_repacked).filter_map(|(entry, exact, config)| {
            let program = Arc::new(kernels::program(problem, &config, &self.target).ok()?);
            let origin = Origin { source: entry.source, exact, record: Some(entry.record.clone()) };
            Some(Choice { config, origin, program })
        })
    }

    /// The entries that apply, the best first, and whether each is of this very call.
    fn ranked(
        &self,
        problem: Problem,
        family: Option<&'static dyn Family>,
    ) -> impl Iterator<Item = (&Entry, bool)> {
        let shape = Shape::of(&problem, &self.target);
        let entries = self.regimes.get(&shape.regime).into_iter().flatten();
        let entries =
            entries.filter(move |entry| family.is_none_or(|it| it.name() == entry.config.family().name()));
        let exact = borrow::exact(entries.clone(), (&problem, &shape)).into_iter();
        let exact = exact.map(move |entry| (entry, shape.has_tensors_of(&entry.shape)));
        let borrowed =
            iter::once_with(move || borrow::borrowed(entries, (&problem, &shape), family, &self.target));
        exact.chain(borrowed.flatten().map(|entry| (entry, false)))
    }

    fn rule_of_thumb(&self, problem: &Problem, family: Option<&'static dyn Family>) -> Result<Choice> {
        let config = kernels::default_config_of(problem, family, &self.target)?;
        let program = Arc::new(kernels::program(problem, &config, &self.target)?);
        Ok(Choice {
            config,
            origin: Origin { source: Source::RuleOfThumb, exact: false, record: None },
            program,
        })
    }
}
