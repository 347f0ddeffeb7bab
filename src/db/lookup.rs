//! Chooses a problem's config: measured for it, measured for a like one, or by rule of thumb.

use std::{
    hash::BuildHasher,
    iter,
    sync::{Arc, Mutex, MutexGuard, OnceLock},
};

use foldhash::{HashMap, HashSet, fast::FixedState};

use super::{
    Choice, Database, Origin, Source,
    borrow::{self, Entry},
    origin::Substitute,
    packed_kind::PackedKind,
    shape::{Regime, Shape},
    variants::{Variant, Variants},
};
use crate::{
    arch::Target,
    error::Result,
    kernels::{self, Config, Family},
    kind::{Kind, Part},
    plan::Launch,
    problem::Problem,
    threads::lock,
};

/// The memo holds this many choices, each problem in the one slot that its hash names.
const MEMO_SLOTS: usize = 4096;
/// A program whose windows or head dims keep changing has no end of kinds.
const MOST_PARTS: usize = 256;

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
    /// The sets that a bundle was packed with. Another GPU or other records might lead to other ones.
    bundled: HashMap<Part, Arc<PackedKind>>,
    variants: Mutex<HashMap<Part, Arc<OnceLock<Arc<Variants>>>>>,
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
        Self {
            target,
            regimes,
            packed: HashMap::default(),
            bundled: HashMap::default(),
            variants: Mutex::default(),
            memo,
        }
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

    pub fn target(&self) -> Target {
        self.target
    }

    /// Adds the kinds that a bundle covers.
    #[must_use]
    pub fn with_kinds<'a>(mut self, kinds: impl IntoIterator<Item = &'a PackedKind>) -> Self {
        let of_arch = kinds.into_iter().filter(|it| it.arch == self.target.arch);
        self.bundled.extend(of_arch.filter_map(|it| Some((it.part().ok()?, Arc::new(it.clone())))));
        self
    }

    /// The best choice, from `family` if one is named.
    pub fn lookup(&self, problem: &Problem, family: Option<&'static dyn Family>) -> Result<Arc<Choice>> {
        let name = family.map(Family::name);
        let is_same = |known: &&Remembered| known.problem == *problem && known.family == name;
        if let Some(known) = self.slot(problem, name).as_deref().filter(is_same) {
            return Ok(known.choice.clone());
        }
        let best = self.best(problem, family)?;
        // The kind's set has these anyway, and takes some milliseconds to choose.
        let is_packed = best.origin.source() == Source::Bundle && best.origin.record.is_none();
        let joins = is_own(&best) || is_packed || best.origin.is_exact() && self.bundled.is_empty();
        let is_free = family.is_some() || joins || best.program.steps.is_empty();
        let choice = if is_free { best } else { self.within_kind(problem, best) };
        Ok(self.remember(problem, name, choice))
    }

    /// Whatever kernels that takes.
    fn best(&self, problem: &Problem, family: Option<&'static dyn Family>) -> Result<Choice> {
        let best = match self.measured(problem, family).next() {
            Some(choice) if is_own(&choice) => Some(choice),
            measured => self.packed_for(problem, family).or(measured),
        };
        best.map_or_else(|| self.rule_of_thumb(problem, family), Ok)
    }

    /// `best`, unless it needs a kernel outside the kind's set and another config can stand in.
    fn within_kind(&self, problem: &Problem, best: Choice) -> Choice {
        let variants = self.variants(&Part::of(problem));
        let admitted = |choice: &Choice| {
            if variants.has_kernels_of(&choice.program) {
                return Some(choice.clone());
            }
            Some(in_place_of(choice, variants.stand_in(problem, &choice.config, &self.target)?))
        };
        admitted(&best)
            .or_else(|| admitted(&self.rule_of_thumb(problem, None).ok()?))
            // Between two probes that want one family, an estimate may favour another.
            .or_else(|| Some(in_place_of(&best, variants.fastest(problem, &self.target)?)))
            .unwrap_or(best)
    }

    /// All that [`lookup`](Self::lookup) may pick for a kind's calls, with the single steps first.
    pub fn variants_of(&self, kind: &Kind) -> Vec<Variant> {
        kind.parts().iter().flat_map(|part| self.variants_of_part(part)).collect()
    }

    pub fn variants_of_part(&self, part: &Part) -> Vec<Variant> {
        self.variants(part).iter().cloned().collect()
    }

    fn variants(&self, part: &Part) -> Arc<Variants> {
        let cell = {
            let mut known = lock(&self.variants);
            if known.len() >= MOST_PARTS && !known.contains_key(part) {
                known.clear();
            }
            known.entry(part.clone()).or_default().clone()
        };
        cell.get_or_init(|| Arc::new(self.choose_variants(part))).clone()
    }

    fn choose_variants(&self, part: &Part) -> Variants {
        let bundled = self.bundled.get(part);
        let may_join = |it: &&Entry| part.may_have(it.record.workload.heads, it.record.workload.head_dim);
        let mut entries: Vec<_> = self.regimes.values().flatten().filter(may_join).collect();
        entries.sort_by_key(|entry| (entry.source, &entry.record.workload, &entry.record.measured_on.gpu));
        let measured = entries.into_iter().filter_map(|entry| {
            let problem = entry.record.workload.problem().ok().filter(|it| Part::of(it) == *part)?;
            let joins = match entry.source {
                Source::User => true,
                _ if bundled.is_some() => false,
                // Of several GPUs' records, only those that serve this one.
                Source::Shipped => self.best(&problem, None).is_ok_and(|it| it.config == entry.config),
                _ => true,
            };
            joins.then_some((problem, &entry.config))
        });
        let mut packed: Vec<_> = self
            .packed
            .values()
            .flatten()
            .filter(|it| bundled.is_none() && Part::of(&it.problem) == *part)
            .collect();
        packed.sort_by_key(|it| it.problem.options);
        let packed = packed.into_iter().map(|it| (it.problem, &it.config));

        let mut variants = Variants::default();
        for (problem, config) in measured.chain(packed) {
            if let Ok(program) = kernels::program(&problem, config, &self.target) {
                variants.add(Variant { problem, config: config.clone(), program: Arc::new(program) });
            }
        }
        match bundled {
            Some(kind) => kind.variants().for_each(|variant| variants.add(variant)),
            None => {
                let wishes = part.probes().filter_map(|probe| Some((probe, self.best(&probe, None).ok()?)));
                variants.add_worthwhile(wishes.collect(), &self.target);
            }
        }
        variants
    }

    /// In place of `wanted`, the best choice whose kernels can be had. [`lookup`](Self::lookup) then gives it too.
    /// After the usual ones it tries the configs that were packed for other calls, nearest first.
    pub fn fall_back(
        &self,
        problem: &Problem,
        family: Option<&'static dyn Family>,
        wanted: &Choice,
        is_at_hand: impl Fn(&Launch) -> bool,
    ) -> Option<Arc<Choice>> {
        let (shape, kind) = (Shape::of(problem, &self.target), Kind::of(problem));
        let mut packed: Vec<_> = self.packed.values().flatten().collect();
        packed.sort_by_key(|it| {
            (it.shape.regime != shape.regime, shape.distance(&it.shape).to_bits(), it.problem.options)
        });
        let mut kinds: Vec<_> = self.bundled.iter().collect();
        kinds.sort_by_cached_key(|&(part, _)| (kind.differences(&part.kind).len(), part));
        let of_kinds = kinds.into_iter().flat_map(|(_, it)| it.configs());
        let mut configs: Vec<_> = self.choices(problem, family).map(|choice| choice.config).collect();
        configs.extend(packed.into_iter().map(|it| it.config.clone()).chain(of_kinds));
        configs.retain(|config| family.is_none_or(|it| it.name() == config.family().name()));
        // Another family may be many times slower.
        configs.sort_by_key(|config| config.knobs_apart(&wanted.config).is_none());

        let mut tried = HashSet::default();
        let choice =
            configs.into_iter().filter(|config| tried.insert(config.clone())).find_map(|config| {
                let program = kernels::program(problem, &config, &self.target).ok();
                let program = Arc::new(program.filter(|it| it.launches().all(&is_at_hand))?);
                Some(Choice { config, origin: wanted.origin.of_substitute(Substitute::Fallback), program })
            })?;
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
        lock(&self.memo[hash as usize % MEMO_SLOTS])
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
        let origin = Origin::new(Source::Bundle, false, None);
        Some(Choice { config: config.clone(), origin, program })
    }

    /// A problem that is worth repacking takes only its own and like records as they are. After those it borrows
    /// from what it becomes. One that is not worth rounding to fp8 borrows only from the call that does not allow that.
    fn measured(
        &self,
        problem: &Problem,
        family: Option<&'static dyn Family>,
    ) -> impl Iterator<Item = Choice> {
        let repacked = kernels::usually_repacked(problem, family, &self.target).map(|it| it.problem);
        let takes_all = repacked.is_none();
        let unrounded = kernels::usually_unrounded(problem, family, &self.target);
        // Rounding costs accuracy, so a win on another shape is no reason for it.
        let may_borrow = unrounded.is_none();
        let own = self
            .ranked(*problem, family)
            .filter(move |&(entry, exact)| (takes_all || entry.shape.is_hampered) && (exact || may_borrow));
        let of_repacked = repacked.into_iter().flat_map(move |it| self.ranked(it, family));
        let own = own.map(|(entry, exact)| (entry, exact, entry.config.clone()));
        let of_repacked = of_repacked.map(|(entry, _)| (entry, false, entry.config.with_repack(true)));
        let of_unrounded = unrounded.into_iter().flat_map(move |it| self.ranked(it, family));
        let of_unrounded = of_unrounded.map(|(entry, _)| (entry, false, entry.config.clone()));
        own.chain(of_repacked).chain(of_unrounded).filter_map(|(entry, exact, config)| {
            let program = Arc::new(kernels::program(problem, &config, &self.target).ok()?);
            let origin = Origin::new(entry.source, exact, Some(entry.record.clone()));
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
        Ok(Choice { config, origin: Origin::new(Source::RuleOfThumb, false, None), program })
    }
}

fn in_place_of(wanted: &Choice, Variant { config, program, .. }: Variant) -> Choice {
    Choice { config, program, origin: wanted.origin.of_substitute(Substitute::WithinKind) }
}

/// Whether the user or the bundle measured this very call.
fn is_own(choice: &Choice) -> bool {
    choice.origin.is_exact() && choice.origin.source() <= Source::Bundle
}
