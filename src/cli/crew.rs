//! The worker processes on the GPUs that `--gpu` names.

use super::{nvrtc, options::Options};
use crate::{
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
        let is_wanted =
            |it: &GpuFacts| options.gpu.as_ref().is_none_or(|name| name.describes(it.arch, &it.name));
        let mut found = Worker::start_all(&options.own_command, |it| size == Size::One && is_wanted(it))?;
        let describe = |(ordinal, worker): (usize, &Result<Worker>)| match worker.as_ref().map(Worker::facts)
        {
            Ok(facts) => format!("GPU {ordinal} is {}, {}", facts.name, facts.arch),
            Err(cause) => format!("GPU {ordinal}: {cause}"),
        };
        let descriptions: Vec<_> = found.iter().enumerate().map(describe).collect();
        let Some(first) = found.iter().flatten().map(Worker::facts).find(|it| is_wanted(it)).cloned() else {
            // It may be the one, and a job that measured nothing on it must not pass for done.
            let is_broken =
                |it: &Result<Worker>| it.as_ref().is_err_and(|cause| cause.kind() == ErrorKind::Driver);
            ensure!(!found.iter().any(is_broken), Driver, "{}; check nvidia-smi", descriptions.join("; "));
            check_driver()?;
            return Ok(Err(match (found.swap_remove(0), &options.gpu) {
                (Err(cause), name) if descriptions.len() == 1 || name.is_none() => cause,
                (_, name) => name.as_ref().expect("any GPU would have done").absence(&descriptions),
            }));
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
