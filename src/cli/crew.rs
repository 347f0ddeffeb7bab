//! The worker processes on the GPUs that `--gpu` names.

use super::{gpu, nvrtc, options::Options};
use crate::{
    arch::Arch,
    cuda::{Compiler, check_driver},
    db::Machine,
    error::{ErrorKind, Result, ensure},
    tune::{GpuFacts, Toolchain, Worker},
};

/// At least one worker. Their GPUs are of one model, as a record is of one.
pub struct Crew {
    pub workers: Vec<Worker>,
    pub toolchain: Toolchain<'static>,
    pub machine: Machine,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Size {
    One,
    All,
}

impl Crew {
    /// The inner error says why no such GPU is here.
    pub fn gather(options: &Options, size: Size) -> Result<Result<Self>> {
        let wanted = options.gpu.as_ref();
        let is_wanted = |it: &GpuFacts| gpu::is_wanted(wanted, label(it));
        let found = Worker::start_all(&options.own_command, |it| size == Size::One && is_wanted(it))?;
        let facts: Vec<_> = found.iter().map(|it| it.as_ref().map(Worker::facts)).collect();
        let descriptions: Vec<_> =
            (0..).zip(&facts).map(|(ordinal, it)| gpu::describe(ordinal, it.map(label))).collect();
        let first = match gpu::first_wanted(
            wanted,
            facts.iter().map(|it| it.cloned().map_err(Clone::clone)),
            label,
        ) {
            Ok(first) => first,
            Err(absence) => {
                // It may be the one, and a job that measured nothing on it must not pass for done.
                let is_broken =
                    facts.iter().any(|it| it.is_err_and(|cause| cause.kind() == ErrorKind::Driver));
                ensure!(!is_broken, Driver, "{}; check nvidia-smi", descriptions.join("; "));
                check_driver()?;
                return Ok(Err(absence));
            }
        };

        let mut workers = Vec::new();
        for (worker, description) in found.into_iter().zip(descriptions) {
            match worker {
                _ if size == Size::One && !workers.is_empty() => {}
                Ok(it) if (&it.facts().name, it.facts().target()) == (&first.name, first.target()) => {
                    workers.push(it)
                }
                Ok(it) if !is_wanted(it.facts()) => {}
                Ok(_) => tracing::warn!("{description}, unlike {}; tune it in a run of its own", first.name),
                Err(_) => tracing::warn!("going on without {description}"),
            }
        }
        let toolchain = nvrtc::toolchain(Compiler::for_gpu(first.arch))?;
        let machine = Machine::new(&first.name, first.target(), toolchain.compiler.version());
        Ok(Ok(Self { workers, toolchain, machine }))
    }
}

fn label(facts: &GpuFacts) -> (Arch, &str) {
    (facts.arch, &facts.name)
}
