//! Decides what goes into a bundle, and compiles it.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    path::Path,
    sync::Arc,
    time::Instant,
};

use rayon::prelude::*;

use super::kinds::Kinds;
use crate::{
    arch::{Arch, Target},
    bundle::{Bundle, MAX_BYTES, PackedShape},
    cli::{nvrtc, output},
    db::{Choice, Database, Dispatcher, Record, Source},
    error::{Result, error},
    files,
    kernels::Config,
    kind::Kind,
    plan::distinct_launches,
    problem::Problem,
    tune::Toolchain,
};

/// The GPU to pick configs for, with its name if that is known.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Destination {
    pub target: Target,
    pub gpu: Option<String>,
}

impl Destination {
    pub fn typical(arch: Arch) -> Self {
        Self { target: Target::typical(arch), gpu: None }
    }
}

/// For which of the new shapes a bundle gets the kernels of their whole kind. No write loses a kind.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reach {
    Kinds,
    /// Those whose kernels are compiled by then.
    KindsBy(Instant),
    SizesOnly,
}

pub struct Packer<'a> {
    bundle: Bundle,
    reach: Reach,
    kinds: Kinds,
    user: &'a Database,
    dispatchers: HashMap<Destination, Dispatcher>,
    /// These replace the bundle's of the same [`key`].
    shapes: BTreeSet<PackedShape>,
    records: Database,
    /// The forward calls that the backward ones among `shapes` need.
    forwards: Vec<(String, Problem, Destination)>,
}

impl<'a> Packer<'a> {
    /// Keeps all that `bundle` serves, whichever release wrote it. Dispatch asks `user` first.
    pub fn new(bundle: Bundle, user: &'a Database, reach: Reach) -> Result<Self> {
        let (shapes, records) = (bundle.shapes().clone(), bundle.database().clone());
        let mut packer = Self {
            reach,
            kinds: Kinds::starting_from(&bundle),
            bundle: bundle.in_current_format(),
            user,
            dispatchers: HashMap::new(),
            shapes: BTreeSet::new(),
            records: Database::default(),
            forwards: Vec::new(),
        };
        if shapes.is_empty() {
            records.records().for_each(|record| packer.add_record(record));
        }
        for shape in shapes.iter().filter(|shape| shape.programs().is_err()) {
            packer.bundle.shapes_mut().remove(shape);
            packer.add_shape(shape)?;
        }
        Ok(packer)
    }

    /// Has the shapes that it started from count as new.
    pub fn name_all_kinds(&mut self) {
        self.bundle
            .shapes()
            .iter()
            .flat_map(PackedShape::kind)
            .for_each(|(arch, kind)| self.kinds.name(arch, kind));
    }

    /// With another config, if its own is no longer legal.
    fn add_shape(&mut self, shape: &PackedShape) -> Result<()> {
        let Err(cause) = shape.programs() else {
            self.shapes.insert(shape.clone());
            return Ok(());
        };
        tracing::warn!("picking another config for {}: {cause}", shape.name);
        self.add_problem(&shape.name, &shape.problem()?, &Destination::typical(shape.arch))
    }

    /// A record that cannot be used is skipped with a warning.
    pub fn add_record(&mut self, record: &Record) {
        let Record { workload, measured_on, .. } = record;
        let destination = Destination { target: measured_on.target(), gpu: Some(measured_on.gpu.clone()) };
        let added = record.checked().and_then(|(problem, config)| {
            self.add_config(&workload.to_string(), &problem, &config, Some(record), &destination)
        });
        added.unwrap_or_else(|cause| tracing::warn!("skipping the record of {workload}: {cause}"));
    }

    /// Adds what dispatch picks.
    pub fn add_problem(&mut self, name: &str, problem: &Problem, destination: &Destination) -> Result<()> {
        let databases = self.bundle.databases(self.user)?;
        let Destination { target, gpu } = destination;
        let dispatcher = self.dispatchers.entry(destination.clone());
        let dispatcher = dispatcher.or_insert_with(|| Dispatcher::new(*target, gpu.as_deref(), databases));
        let choice = dispatcher.lookup(problem, None).map_err(|cause| cause.about(name))?;
        // A fleet may have several kinds of GPU of one architecture, each with its own winner.
        let is_own = |choice: &Choice| choice.origin.is_exact() && choice.origin.source() == Source::User;
        let others: Vec<_> = dispatcher.choices(problem, None).take_while(is_own).skip(1).collect();
        let workload = |choice: &Choice| choice.origin.record.as_ref().map(|record| record.workload.clone());
        for other in others.iter().filter(|other| workload(other) == workload(&choice)) {
            self.add_config(name, problem, &other.config, other.origin.record.as_deref(), destination)?;
        }
        self.add_config(name, problem, &choice.config, choice.origin.record.as_deref(), destination)
    }

    /// `record` speaks for the config. It may be of a near problem.
    pub fn add_config(
        &mut self,
        name: &str,
        problem: &Problem,
        config: &Config,
        record: Option<&Record>,
        destination: &Destination,
    ) -> Result<()> {
        self.kinds.name(destination.target.arch, Kind::of(problem));
        self.kinds.choose_for(destination);
        if problem.is_backward() {
            self.forwards.push((format!("forward of {name}"), problem.forward()?, destination.clone()));
        }
        self.shapes.insert(PackedShape::new(name, destination.target.arch, problem, config));
        // A near shape may borrow the shipped record of one that the user has tuned.
        let displaces_own =
            |record| self.records.rival_of(record).is_some_and(|held| self.user.contains(held));
        if let Some(record) = record.filter(|&record| !displaces_own(record)) {
            self.records.insert(record.clone());
        }
        Ok(())
    }

    fn add_forwards(&mut self) -> Result<()> {
        let mut added: HashSet<_> = self.shapes.iter().map(call_of).collect();
        for (name, problem, destination) in std::mem::take(&mut self.forwards) {
            if added.insert((destination.target.arch, problem.to_string())) {
                self.add_problem(&name, &problem, &destination)?;
            }
        }
        Ok(())
    }

    fn all_shapes(&self) -> impl Iterator<Item = &PackedShape> {
        self.shapes.iter().chain(self.bundle.shapes())
    }

    /// Adds the shapes and records of `earlier` that nothing here replaces, and counts those shapes. Their
    /// kernels are compiled anew, so that none is of another release or NVRTC than the rest.
    pub fn keep(&mut self, earlier: &Bundle) -> Result<usize> {
        self.kinds.keep(earlier);
        let replaced: HashSet<_> = self.all_shapes().map(key).collect();
        let kept: Vec<_> = earlier.shapes().iter().filter(|shape| !replaced.contains(&key(shape))).collect();
        kept.iter().try_for_each(|shape| self.add_shape(shape))?;

        let shipped = Database::shipped()?;
        for record in earlier.database().records() {
            // A shipped record gives way to what the user measured with these kernels.
            let gives_way = |new: &Record| new != record && shipped.contains(new) && !record.is_stale();
            if self.records.rival_of(record).or(self.bundle.database().rival_of(record)).is_none_or(gives_way)
            {
                self.records.insert(record.clone());
                if earlier.shapes().is_empty() {
                    self.add_record(record);
                }
            }
        }
        Ok(kept.len())
    }

    /// Writes the bundle, with all that the one at `path` serves. `toolchain` gives one for these architectures.
    pub fn write<'t>(
        mut self,
        path: &Path,
        toolchain: impl FnOnce(BTreeSet<Arch>) -> Result<Toolchain<'t>>,
    ) -> Result<Bundle> {
        self.add_forwards()?;
        let (_turn, file) = (files::lock(path)?, path.display());
        let earlier = Bundle::read_replaceable(path)?;
        let kept = self.keep(&earlier).map_err(|cause| {
            error!(
                File,
                "cannot keep what {file} has: {cause}. It is left as it is: remove it, or give --out"
            )
        })?;
        let replaces_format_1 = earlier.is_format_1();
        drop(earlier);
        if kept > 0 {
            let shapes = output::count(kept, "other shape");
            output::note(format_args!("Keeping {shapes} of {file}; remove that file to start anew."));
        }
        let toolchain = toolchain(self.all_shapes().map(|shape| shape.arch).collect())?;
        let bundle = self.finish(toolchain)?;
        if replaces_format_1 {
            let copy = files::copy_beside(path, "v1", MAX_BYTES)?;
            output::note(format_args!(
                "Kept the old file as {}, for machines with sdpa-tune 0.1.0, which cannot read the new one.",
                copy.display()
            ));
        }
        bundle.write(path)?;
        Ok(bundle)
    }

    /// Dispatch prefers them, so a kind would not run as fast without them.
    fn add_records_of_kinds(&mut self) {
        if self.reach == Reach::SizesOnly {
            return;
        }
        let is_named = |record: &&Record| {
            let kind = record.workload.problem().map(|problem| Kind::of(&problem));
            kind.is_ok_and(|kind| self.kinds.is_named(record.measured_on.arch, kind))
                && !self.records.contains(record)
        };
        let records: Vec<_> = self.user.records().filter(is_named).collect();
        records.into_iter().for_each(|record| self.add_record(record));
    }

    /// The bundle, with every kernel of every shape and kind.
    pub fn finish(mut self, toolchain: Toolchain<'_>) -> Result<Bundle> {
        self.add_forwards()?;
        self.add_records_of_kinds();
        self.add_forwards()?;
        let mut bundle = self.bundle;
        self.records.records().for_each(|record| bundle.database_mut().insert(record.clone()));
        let replaced: HashSet<_> = self.shapes.iter().map(key).collect();
        bundle.shapes_mut().retain(|shape| !replaced.contains(&key(shape)));
        bundle.shapes_mut().extend(self.shapes);
        add_winners(&mut bundle);

        let mut programs = Vec::new();
        for shape in bundle.shapes() {
            let own = shape.programs().map_err(|cause| cause.about(&shape.name))?;
            let lacking = own.into_iter().filter(|program| bundle.first_missing(program).is_some());
            programs.extend(lacking.map(|program| (shape.name.clone(), Arc::new(program))));
        }
        let kinds = self.kinds.choose(&bundle, self.user, self.reach)?;
        let needed = kinds.iter().filter(|kind| kind.deadline.is_none()).flat_map(|kind| &kind.programs);
        let mut launches =
            distinct_launches(programs.iter().map(|(_, it)| it).chain(needed).map(Arc::as_ref));
        launches.retain(|launch| !bundle.has(launch));
        let builder = nvrtc::compile_all(toolchain, &launches);

        let mut packed = BTreeSet::new();
        for kind in kinds {
            let lacking: Vec<_> =
                kind.programs.into_iter().filter(|it| bundle.first_missing(it).is_some()).collect();
            if kind.deadline.is_some() {
                let launches = distinct_launches(lacking.iter().map(Arc::as_ref));
                launches
                    .par_iter()
                    .with_max_len(1)
                    .for_each(|launch| builder.compile_ahead(launch, kind.deadline));
                if !lacking.iter().all(|program| builder.is_ready(program)) {
                    continue;
                }
            }
            programs.extend(lacking.into_iter().map(|program| (kind.name.clone(), program)));
            packed.extend(kind.parts);
        }
        bundle.set_kinds(packed.into_iter().collect());
        for (name, program) in &programs {
            for launch in program.launches().filter(|launch| !bundle.has(launch)).collect::<Vec<_>>() {
                let cubin = builder.cubin(launch).map_err(|cause| cause.about(name))?;
                bundle.add(launch, &cubin.bytes, toolchain.compiler.version())?;
            }
        }
        Ok(bundle)
    }
}

/// Dispatch puts the record of a call before any config that was packed for it. So the winner of each kind of
/// GPU needs a shape, also where that of another kind has just replaced it.
fn add_winners(bundle: &mut Bundle) {
    let mut configs = HashMap::<_, Vec<_>>::new();
    for shape in bundle.shapes() {
        configs.entry(call_of(shape)).or_default().extend(shape.config());
    }
    let lacking = |record: &Record| {
        let (problem, config) = record.checked().ok()?;
        let shape = PackedShape::new(&record.workload, record.measured_on.arch, &problem, &config);
        (!configs.get(&call_of(&shape))?.contains(&config)).then_some(shape)
    };
    let winners: Vec<_> = bundle.database().records().filter_map(lacking).collect();
    bundle.shapes_mut().extend(winners);
}

/// As this release spells it, whichever packed the shape.
fn call_of(shape: &PackedShape) -> (Arch, String) {
    (shape.arch, shape.problem().map_or_else(|_| shape.call.clone(), |problem| problem.to_string()))
}

/// With the name, as shapes that differ in what their mask holds have one call.
fn key(shape: &PackedShape) -> ((Arch, String), String) {
    (call_of(shape), shape.name.clone())
}
