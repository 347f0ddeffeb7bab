//! Runs jobs on the workers' GPUs, each taking the next when it is free.

use std::{
    iter,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
        mpsc::{self, Sender},
    },
    thread,
    time::Instant,
};

use super::{
    build::{Builder, Toolchain},
    contest::{Contest, Venue},
    inspect,
    job::Job,
    neighbours::Neighbours,
    outcome::Outcome,
    queue::{Queue, Taker},
    schedule::{Limits, Schedule},
    watch::Watch,
    worker::{Setback, Worker},
};
use crate::{
    arch::Target,
    db::Search,
    error::Result,
    kernels::{self, Config},
    plan::{Launch, Program},
    threads::{cores, lock},
};

/// The niceness of the threads that compile, so that those which keep a GPU fed never wait for a core.
const COMPILING_NICENESS: i32 = 5;
/// Starters are compiled so many jobs early, or a short budget would all go to the first job's candidates.
const STARTERS_LEAD: usize = 3;

/// Tells `begun` each job's index as a GPU turns to it, and hands outcomes to `finished` as they come. The workers' GPUs are of one
/// model. A job has no outcome if the budget ends before it does, or no GPU is left, which is an error.
pub fn run(
    workers: Vec<Worker>,
    toolchain: Toolchain<'_>,
    jobs: &[Job],
    limits: Limits,
    begun: impl Fn(usize) + Sync,
    mut finished: impl FnMut(Vec<(usize, Outcome)>) -> Result<()>,
) -> Result<()> {
    let Some(target) = workers.first().map(|it| it.facts().target()).filter(|_| !jobs.is_empty()) else {
        return Ok(());
    };
    let workers: Vec<_> = workers.into_iter().take(jobs.len()).collect();
    let (gpus, _watch) = (workers.len(), Watch::start(&workers));
    let inspector = toolchain.cache.compile(toolchain.compiler, inspect::SOURCE, target.arch)?;
    let run = Run {
        jobs,
        target,
        limits,
        schedule: limits.budget.map(|budget| Schedule::new(budget, Instant::now(), jobs.len(), gpus)),
        builder: Builder::new(toolchain),
        inspector: &inspector.bytes,
        neighbours: Mutex::default(),
        begun: &begun,
        is_over: AtomicBool::new(false),
    };
    let queue = Queue::new(gpus..jobs.len());
    let lead = gpus + STARTERS_LEAD;
    let later =
        (0..jobs.len()).flat_map(|index| [run.others_kernels(index), run.starters_kernels(index + lead)]);
    let kernels = Mutex::new((0..lead).map(|index| run.starters_kernels(index)).chain(later).flatten());

    thread::scope(|scope| {
        for _ in 0..cores().saturating_sub(gpus).max(1) {
            scope.spawn(|| run.compile(iter::from_fn(|| lock(&kernels).next())));
        }
        let ((sender, outcomes), run) = (mpsc::channel(), &run);
        let takers: Vec<_> = workers.iter().map(|_| queue.taker()).collect();
        let drive = |(first, (worker, taker))| {
            let sender = sender.clone();
            scope.spawn(move || run.drive(worker, first, taker, &sender))
        };
        let drivers: Vec<_> = workers.into_iter().zip(takers).enumerate().map(drive).collect();
        drop(sender);

        // All that have come in at once, as storing them may take longer than the next one does.
        let handed = outcomes
            .iter()
            .try_for_each(|one| finished(iter::once(one).chain(outcomes.try_iter()).collect()));
        run.is_over.store(true, Ordering::Relaxed);
        let ends =
            drivers.into_iter().map(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        let loss = ends.filter_map(Result::err).last();
        handed.and(loss.filter(|_| !queue.is_empty()).map_or(Ok(()), Err))
    })
}

struct Run<'a> {
    jobs: &'a [Job],
    target: Target,
    limits: Limits,
    schedule: Option<Schedule>,
    builder: Builder<'a>,
    inspector: &'a [u8],
    neighbours: Mutex<Neighbours>,
    begun: &'a (dyn Fn(usize) + Sync),
    is_over: AtomicBool,
}

/// A kernel, and the moment that it is needed by.
type Needed = (Launch, Option<Instant>);

fn kernels_of(programs: impl Iterator<Item = Program>, needed_by: Option<Instant>) -> Vec<Needed> {
    let launches = programs.flat_map(|program| program.launches().cloned().collect::<Vec<_>>());
    launches.map(|launch| (launch, needed_by)).collect()
}

impl Run<'_> {
    fn starters_kernels(&self, index: usize) -> Vec<Needed> {
        let Some(job) = self.jobs.get(index) else { return Vec::new() };
        let forward = job.forward_program(&self.target).ok().flatten();
        let programs = forward.into_iter().chain(self.programs(job, &job.starters));
        kernels_of(programs, self.schedule.map(|schedule| schedule.end))
    }

    fn others_kernels(&self, index: usize) -> Vec<Needed> {
        let job = &self.jobs[index];
        let configs = job.configs(&self.target).unwrap_or_default();
        let others = self.programs(job, configs.get(job.starters.len()..).unwrap_or_default());
        kernels_of(others, self.schedule.map(|schedule| schedule.slot(index).closes))
    }

    /// What cannot be planned is the contest's to report.
    fn programs(&self, job: &Job, configs: &[Config]) -> impl Iterator<Item = Program> {
        configs.iter().filter_map(|config| kernels::program(&job.problem().ok()?, config, &self.target).ok())
    }

    fn compile(&self, kernels: impl Iterator<Item = Needed>) {
        // On Linux this is the thread's alone. Without it the search is only slower.
        let _ = rustix::process::nice(COMPILING_NICENESS);
        for (launch, needed_by) in kernels.take_while(|_| !self.is_over.load(Ordering::Relaxed)) {
            self.builder.compile_ahead(&launch, needed_by);
        }
    }

    /// Keeps one GPU busy, starting with the job at `first`. An error means that the GPU is lost.
    fn drive(
        &self,
        mut worker: Worker,
        first: usize,
        queue: Taker<'_>,
        outcomes: &Sender<(usize, Outcome)>,
    ) -> Result<()> {
        worker.deadline = self.schedule.map(|schedule| schedule.end);
        let mut present = Some(first);
        while let Some(index) = present.filter(|_| !self.is_over.load(Ordering::Relaxed)) {
            let next = queue.take();
            (self.begun)(index);
            let outcome = match self.contest(&mut worker, index, next) {
                Ok(outcome) => outcome,
                Err(Setback::Rejected(rejection)) => Outcome::forfeit(&self.jobs[index].starters, &rejection),
                Err(Setback::OutOfTime) => break,
                Err(Setback::GpuLost(cause)) => {
                    tracing::warn!("{cause}");
                    queue.leave_with(next.into_iter().chain([index]));
                    return Err(cause);
                }
            };
            // The listener goes only after all the drivers.
            let _ = outcomes.send((index, outcome));
            present = next.or_else(|| queue.wait());
        }
        Ok(())
    }

    fn contest(&self, worker: &mut Worker, index: usize, next: Option<usize>) -> Result<Outcome, Setback> {
        let (mut job, start) = (self.jobs[index].clone(), Instant::now());
        let problem = job.problem()?;
        if job.search != Search::Partial {
            let winners = lock(&self.neighbours).nearest(&problem, &self.target);
            winners.into_iter().for_each(|config| job.add_starter(config));
        }
        worker.turn_to((index, &job), next.map(|next| (next, &self.jobs[next])))?;
        let waited = start.elapsed();
        let venue = Venue {
            worker,
            job: (index, &job),
            next: next.map(|next| (next, &self.jobs[next])),
            inspector: self.inspector,
            time_limit: self.limits.candidate.unwrap_or_else(|| job.time_limit()),
        };
        let outcome =
            Contest::new(venue, &self.builder, self.schedule.map(|schedule| schedule.slot(index)))?.run()?;
        if let Some(&(winner, _)) = outcome.finalists().first() {
            lock(&self.neighbours).add(&problem, winner.clone(), &self.target);
        }
        let ran = start.elapsed() - waited;
        tracing::info!("{}: waited {waited:.2?} for the reference, then ran for {ran:.2?}", job.workload);
        Ok(outcome)
    }
}
