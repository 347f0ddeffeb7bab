//! The search: compile the candidates, check them, and time those that are right.
//!
//! Three things go on at once, so that the GPU rarely waits: a pool compiles the kernels of every
//! job in order, one thread computes the next job's reference, and the caller's thread runs the GPU.

mod bench;
mod build;
mod inspect;
mod outcome;
mod race;
mod skipped;

use std::{
    sync::{Arc, mpsc},
    thread,
    time::Instant,
};

use bench::Bench;
pub use build::{Builder, Built, Toolchain};
use inspect::Inspected;
pub use outcome::{Candidate, Outcome, Rejection};
use race::{Timing, Track, race};
pub use skipped::share_of_cells_skipped;

use crate::{
    cuda::Device,
    error::{Error, ErrorKind, Result, ensure},
    kernels::{self, Config},
    plan::Program,
    problem::{Layout, Problem},
    verify::{Expected, HostTensor, Inputs},
    workload::Workload,
};

const INPUT_SEED: u64 = 1;

/// A problem and the configs to race on it.
#[derive(Clone, Debug)]
pub struct Job {
    pub workload: Workload,
    /// A mask tensor that stands in for the workload's.
    pub own_mask: Option<HostTensor>,
    pub configs: Vec<Config>,
    /// So many of the first configs are timed even if they spill, and are sure to be in the final.
    pub seeded: usize,
}

impl Job {
    /// With only the first config seeded.
    pub fn new(workload: Workload, configs: Vec<Config>) -> Self {
        Self { workload, own_mask: None, seeded: configs.len().min(1), configs }
    }

    pub fn problem(&self) -> Result<Problem> {
        let problem = self.workload.problem()?;
        Ok(Problem { mask: self.own_mask.as_ref().map(|mask| *mask.layout()).or(problem.mask), ..problem })
    }

    pub fn inputs(&self) -> Result<Inputs> {
        let inputs = Inputs::of_workload(&self.workload, INPUT_SEED)?;
        Ok(Inputs { problem: self.problem()?, mask: self.own_mask.clone().or(inputs.mask), ..inputs })
    }

    /// The inputs and their reference. Tensors that the GPU cannot hold are refused before they are
    /// made, as they might exhaust the host's memory first.
    fn prepare(&self, gpu_bytes: u64) -> Result<(Inputs, Expected)> {
        let Problem { q, k, v, out, mask, .. } = self.problem()?;
        let bytes: u64 = [q, k, v, out].iter().chain(&mask).map(Layout::span_bytes).sum();
        ensure!(
            bytes <= gpu_bytes,
            OutOfMemory,
            "the tensors take {} MiB, and the GPU has {}",
            bytes >> 20,
            gpu_bytes >> 20
        );
        let inputs = self.inputs()?;
        let expected = Expected::sampled_rows(&inputs);
        Ok((inputs, expected))
    }
}

/// Runs the jobs in order, and hands each outcome to `finished` with the job's index. A candidate
/// that fails is only rejected; one that leaves the GPU unusable ends the run with an error.
pub fn run(
    device: &Device,
    toolchain: Toolchain<'_>,
    jobs: &[Job],
    mut finished: impl FnMut(usize, Outcome) -> Result<()>,
) -> Result<()> {
    let (target, (_, gpu_bytes)) = (device.target(), device.memory()?);
    let plan = |job: &Job| -> Result<Vec<Result<Arc<Program>>>> {
        let problem = job.problem()?;
        Ok(job
            .configs
            .iter()
            .map(|config| kernels::program(&problem, config, &target).map(Arc::new))
            .collect())
    };
    let programs = jobs.iter().map(plan).collect::<Result<Vec<_>>>()?;
    let builder = Builder::new(toolchain, programs.iter().flatten().flatten().map(Arc::as_ref));

    builder.compile_during(|| {
        thread::scope(|scope| {
            // A rendezvous, so that at most two jobs' masks are in memory.
            let (sender, receiver) = mpsc::sync_channel(0);
            scope.spawn(move || jobs.iter().try_for_each(|job| sender.send(job.prepare(gpu_bytes)).ok()));
            let inspector = toolchain.cache.compile(toolchain.compiler, inspect::SOURCE, target.arch)?;
            let mut start = Instant::now();
            for (index, prepared) in receiver.into_iter().enumerate() {
                let job = &jobs[index];
                let build = |program: &Result<Arc<Program>>| builder.build(&program.clone()?);
                let builds: Vec<_> = programs[index].iter().map(build).collect();
                let waited = start.elapsed();
                let bench = prepared.as_ref().map_err(Clone::clone);
                let bench = bench
                    .and_then(|(inputs, expected)| Bench::new(device, inputs, expected, &inspector.bytes));
                let outcome = match bench {
                    Ok(mut bench) => {
                        let outcome = contest(&mut bench, job, &builds);
                        bench.close();
                        outcome
                    }
                    Err(cause) if cause.kind() == ErrorKind::OutOfMemory => {
                        contest(&mut Closed(cause.into()), job, &builds)
                    }
                    Err(cause) => Err(cause),
                };
                let ran = start.elapsed() - waited;
                tracing::info!("{}: waited {waited:.2?} for the host, then ran for {ran:.2?}", job.workload);
                finished(index, outcome.map_err(|cause| about(&job.workload, &cause))?)?;
                start = Instant::now();
            }
            Ok(())
        })
    })
}

/// The same error, with the workload that it arose on.
pub fn about(workload: &Workload, cause: &Error) -> Error {
    Error::new(cause.kind(), format!("{workload}: {cause}"))
}

/// A track that admits only candidates that are right.
trait Venue: Track {
    /// Checks a candidate and, if it is right, makes it the next entrant. An error means that the
    /// candidate has left the GPU unusable.
    fn enter(&mut self, name: &str, built: &Built) -> Result<Result<Inspected, Rejection>>;
}

/// A venue that could not be set up, and turns every candidate away with the reason.
struct Closed(Rejection);

impl Venue for Closed {
    fn enter(&mut self, _: &str, _: &Built) -> Result<Result<Inspected, Rejection>> {
        Ok(Err(self.0.clone()))
    }
}

impl Track for Closed {
    fn lap(&mut self, _: &[usize]) -> Result<Vec<f64>> {
        unreachable!("nobody has entered")
    }
}

fn contest(venue: &mut impl Venue, job: &Job, builds: &[Result<Built>]) -> Result<Outcome> {
    let mut candidates = Vec::new();
    for (index, (config, built)) in job.configs.iter().zip(builds).enumerate() {
        let verdict = match built {
            Err(cause) => Err(cause.clone().into()),
            Ok(built) => match built.flaw().filter(|_| index >= job.seeded) {
                Some(flaw) => Err(flaw),
                None => venue.enter(&config.to_string(), built)?,
            },
        };
        let resources = built.as_ref().ok().map(Built::resources);
        candidates.push(Candidate { config: config.clone(), resources, verdict, timing: Timing::default() });
    }
    let right = |candidates: &[Candidate]| candidates.iter().filter(|it| it.verdict.is_ok()).count();
    let seeded: Vec<_> = (0..right(&candidates[..job.seeded])).collect();
    let timings = race(venue, right(&candidates), &seeded)?;
    for (candidate, timing) in candidates.iter_mut().filter(|it| it.verdict.is_ok()).zip(timings) {
        candidate.timing = timing;
    }
    Ok(Outcome(candidates))
}

#[cfg(test)]
mod tests;
