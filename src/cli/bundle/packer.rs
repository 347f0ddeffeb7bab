//! Decides what goes into a bundle, and compiles it.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use crate::{
    arch::{Arch, Target},
    bundle::{Bundle, Shape, call},
    cli::output,
    db::{Choice, Database, Dispatcher, Record, Source},
    error::Result,
    kernels::Config,
    problem::Problem,
    tune::{Builder, Toolchain},
};

/// The GPU to pick configs for, with its name if that is known.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Destination {
    pub target: Target,
    pub gpu: Option<String>,
}

pub struct Packer<'a> {
    bundle: Bundle,
    user: &'a Database,
    dispatchers: HashMap<Destination, Dispatcher>,
    /// These replace what the bundle had for their problems.
    shapes: BTreeSet<Shape>,
    records: Database,
    /// The forward calls that the backward ones among `shapes` need.
    forwards: Vec<(String, Problem, Destination)>,
}

impl<'a> Packer<'a> {
    /// Keeps all that `bundle` serves, whichever release wrote it. Dispatch asks `user` first.
    pub fn new(bundle: Bundle, user: &'a Database) -> Result<Self> {
        let (shapes, records) = (bundle.shapes().clone(), bundle.database().clone());
        let mut packer = Self {
            bundle,
            user,
            dispatchers: HashMap::new(),
            shapes: BTreeSet::new(),
            records: Database::default(),
            forwards: Vec::new(),
        };
        if shapes.is_empty() {
            records.records().for_each(|record| packer.add_record(record));
        }
        for shape in &shapes {
            if let Err(cause) = shape.programs() {
                tracing::warn!("picking another config for {}: {cause}", shape.name);
                packer.bundle.shapes_mut().remove(shape);
                let destination = Destination { target: Target::typical(shape.arch), gpu: None };
                packer.add_problem(&shape.name, &shape.problem()?, &destination)?;
            }
        }
        Ok(packer)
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
        let databases = [
            (Source::User, self.user),
            (Source::Bundle, self.bundle.database()),
            (Source::Shipped, Database::shipped()?),
        ];
        let Destination { target, gpu } = destination;
        let dispatcher = self.dispatchers.entry(destination.clone());
        let dispatcher = dispatcher.or_insert_with(|| Dispatcher::new(*target, gpu.as_deref(), databases));
        let choice = dispatcher.lookup(problem, None).map_err(|cause| cause.about(name))?;
        // A fleet may have several kinds of GPU of one architecture, each with its own winner.
        let is_own = |choice: &Choice| choice.origin.is_exact() && choice.origin.source() == Source::User;
        let others: Vec<_> = dispatcher.choices(problem, None).take_while(is_own).skip(1).collect();
        let workload = |choice: &Choice| choice.origin.record.as_ref().map(|record| record.workload);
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
        if problem.backward.is_some() {
            self.forwards.push((
                format!("forward of {name}"),
                call::forward_of(problem)?,
                destination.clone(),
            ));
        }
        self.shapes.insert(Shape::new(name, destination.target.arch, problem, config));
        // A near shape may borrow the shipped record of one that the user has tuned.
        let displaces_own =
            |record| self.records.rival_of(record).is_some_and(|held| self.user.contains(held));
        if let Some(record) = record.filter(|&record| !displaces_own(record)) {
            self.records.insert(record.clone());
        }
        Ok(())
    }

    pub fn archs(&self) -> BTreeSet<Arch> {
        self.shapes.iter().chain(self.bundle.shapes()).map(|shape| shape.arch).collect()
    }

    /// The bundle, with every kernel of every shape.
    pub fn finish(mut self, toolchain: Toolchain<'_>) -> Result<Bundle> {
        let key = |shape: &Shape| (shape.arch, shape.call.clone());
        let mut added: HashSet<_> = self.shapes.iter().map(key).collect();
        for (name, problem, destination) in std::mem::take(&mut self.forwards) {
            if added.insert((destination.target.arch, call::spell(&problem))) {
                self.add_problem(&name, &problem, &destination)?;
            }
        }
        let mut bundle = self.bundle;
        bundle.shapes_mut().retain(|shape| !added.contains(&key(shape)));
        bundle.shapes_mut().extend(self.shapes);
        self.records.records().for_each(|record| bundle.database_mut().insert(record.clone()));

        let (mut lacking, mut kernels) = (Vec::new(), HashSet::new());
        for shape in bundle.shapes() {
            for program in shape.programs().map_err(|cause| cause.about(&shape.name))? {
                let new =
                    program.launches().filter(|it| kernels.insert(it.kernel.clone()) && !bundle.has(it));
                if new.count() > 0 {
                    lacking.push((shape.name.clone(), Arc::new(program)));
                }
            }
        }
        let builder = Builder::new(toolchain, lacking.iter().map(|(_, program)| &**program));
        let progress = output::progress(builder.kernel_count()).with_message("compiling");
        builder.compile_all(|| progress.inc(1));
        for (name, program) in &lacking {
            let built = builder.build(program).map_err(|cause| cause.about(name))?;
            for launch in program.launches() {
                bundle.add(launch, &built.cubin(launch).bytes, toolchain.compiler.version());
            }
        }
        Ok(bundle)
    }
}
