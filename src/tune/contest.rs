//! One job on one GPU: admit the candidates that are right, and race them.
//!
//! A candidate that is wrong may have written anywhere, and one that faults or hangs takes the worker
//! with it. After either, the tensors are set up afresh and those admitted before enter again.

use std::{
    mem,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use super::{
    build::{Builder, Built},
    channel::Request,
    job::Job,
    outcome::{Candidate, Cause, Outcome, Rejection},
    race::{self, ROUND_US, Rules, Track},
    schedule::Slot,
    serve::Admitted,
    worker::{Setback, Worker},
};
use crate::{
    db::Search,
    identity::hash_of_kernels,
    kernels::{self, Config},
    plan::Program,
};

/// Each lost worker costs seconds, so a family that loses this many before any success is given up.
const MOST_LOSSES: usize = 4;
/// For allocating and uploading a job's tensors.
const OPENING_LIMIT: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(2);

/// A worker, and what it needs to be set up again. Jobs come with their indices.
pub struct Venue<'a> {
    pub worker: &'a mut Worker,
    pub job: (usize, &'a Job),
    pub next: Option<(usize, &'a Job)>,
    pub inspector: &'a [u8],
    /// For checking one candidate.
    pub time_limit: Duration,
}

pub struct Contest<'a> {
    venue: Venue<'a>,
    builder: &'a Builder<'a>,
    slot: Option<Slot>,
    candidates: Vec<Candidate>,
    /// The candidates that are still to be checked, by index and in order.
    waiting: Vec<(usize, Arc<Program>)>,
    /// Those that the worker holds, in its order.
    entrants: Vec<Entrant>,
    /// Those that it held before it was last set up.
    returning: Vec<Entrant>,
    is_open: bool,
    /// After a loss in the middle of a lap, each round is asked for by itself, to tell whose fault it is.
    one_at_a_time: bool,
}

struct Entrant {
    candidate: usize,
    program: Arc<Program>,
    call_us: f64,
}

impl<'a> Contest<'a> {
    pub fn new(venue: Venue<'a>, builder: &'a Builder<'a>, slot: Option<Slot>) -> Result<Self, Setback> {
        let (job, target) = (venue.job.1, venue.worker.facts().target());
        let (problem, mut candidates, mut waiting) = (job.problem()?, Vec::new(), Vec::new());
        for (index, config) in job.configs(&target)?.into_iter().enumerate() {
            let program = kernels::program(&problem, &config, &target).map(Arc::new);
            let verdict = program.as_ref().err().map_or_else(Rejection::out_of_time, |it| it.clone().into());
            candidates.push(Candidate::rejected(config, verdict));
            waiting.extend(program.ok().map(|program| (index, program)));
        }
        let (entrants, returning) = (Vec::new(), Vec::new());
        Ok(Self {
            venue,
            builder,
            slot,
            candidates,
            waiting,
            entrants,
            returning,
            is_open: false,
            one_at_a_time: false,
        })
    }

    pub fn run(mut self) -> Result<Outcome, Setback> {
        let job = self.venue.job.1;
        while let Some((candidate, program)) = self.next_to_check() {
            self.admit(candidate, program)?;
        }
        // Every turn but the first and the last rejects a candidate.
        loop {
            while let Some(Entrant { candidate, program, .. }) = self.returning.pop() {
                self.admit(candidate, program)?;
            }
            let sure = if job.search == Search::Partial { job.starters.len() } else { 1 };
            let seeded = (0..self.entrants.len()).filter(|&it| self.entrants[it].candidate < sure).collect();
            let left = self.slot.map(|slot| slot.due.saturating_duration_since(Instant::now()));
            let rules = Rules::new(self.entrants.len(), seeded, job.search == Search::Exhaustive, left);
            match race::race(&mut self, &rules) {
                Ok(timings) => {
                    for (entrant, timing) in self.entrants.iter().zip(timings) {
                        self.candidates[entrant.candidate].timing = timing;
                    }
                    let is_whole = self.waiting.is_empty() && !rules.is_hurried;
                    let search = if is_whole { job.search } else { Search::Partial };
                    return Ok(Outcome { candidates: self.candidates, search });
                }
                Err(Setback::Rejected(_)) => self.close(),
                Err(other) => return Err(other),
            }
        }
    }

    fn is_starter(&self, candidate: usize) -> bool {
        candidate < self.venue.job.1.starters.len()
    }

    /// The first that is compiled, so that the GPU does not wait for one while it could check another.
    fn next_to_check(&mut self) -> Option<(usize, Arc<Program>)> {
        loop {
            let first = self.waiting.first()?.0;
            let is_starter = self.is_starter(first);
            let is_closed = self.slot.is_some_and(|slot| {
                let racing = race::shortest(self.entrants.iter().chain(&self.returning).map(|it| it.call_us));
                Instant::now() > slot.closes || Instant::now() + racing > slot.due
            });
            // A job with no sound starter goes on until it has an entrant.
            let has_entrant = !(self.entrants.is_empty() && self.returning.is_empty());
            let place = match self.waiting.iter().position(|(_, program)| self.builder.is_ready(program)) {
                // The first entrant sets the length of everyone's graphs.
                _ if first == 0 || is_closed && is_starter => 0,
                _ if is_closed && has_entrant => return None,
                Some(place) => place,
                None if is_starter || is_closed || self.slot.is_none() => 0,
                None => {
                    thread::sleep(POLL);
                    continue;
                }
            };
            return Some(self.waiting.remove(place));
        }
    }

    /// Gives the candidate its verdict. A setback here is the whole job's.
    fn admit(&mut self, index: usize, program: Arc<Program>) -> Result<(), Setback> {
        let verdict = match self.build(&program)? {
            Ok(built) => {
                self.candidates[index].resources = Some(built.resources());
                let flaw = built.flaw().filter(|_| !self.is_starter(index));
                match flaw.or_else(|| self.given_up(index)) {
                    Some(rejection) => Err(rejection),
                    None => self.enter(index, &built)?,
                }
            }
            Err(rejection) => Err(rejection),
        };
        if let Ok(Admitted { call_us, .. }) = verdict {
            self.entrants.push(Entrant { candidate: index, program, call_us });
        }
        self.candidates[index].verdict = verdict.map(|admitted| admitted.inspected);
        Ok(())
    }

    fn build(&self, program: &Arc<Program>) -> Result<Result<Built, Rejection>, Setback> {
        let is_too_late = |end| !self.builder.is_ready(program) && !self.builder.could_compile_by(end);
        if self.venue.worker.deadline.is_some_and(is_too_late) {
            return Err(Setback::OutOfTime);
        }
        Ok(self.builder.build(program).map_err(Rejection::from))
    }

    fn given_up(&self, index: usize) -> Option<Rejection> {
        let family = self.candidates[index].config.family().name();
        let verdicts =
            || self.candidates.iter().filter(|it| it.config.family().name() == family).map(|it| &it.verdict);
        let losses = verdicts().filter(|it| it.as_ref().is_err_and(Rejection::spoils_the_process)).count();
        let is_hopeless = losses >= MOST_LOSSES && verdicts().all(Result::is_err) && !self.is_starter(index);
        is_hopeless
            .then(|| Rejection::new(Cause::Untried, format!("{losses} others of {family} faulted or hung")))
    }

    fn enter(&mut self, index: usize, built: &Built) -> Result<Result<Admitted, Rejection>, Setback> {
        self.open()?;
        let config = self.candidates[index].config.clone();
        tracing::debug!("checking {config}");
        let request = Request::Enter { config, kernels: hash_of_kernels(&built.program)? };
        match self.venue.worker.ask(&request, &built.cubins(), self.venue.time_limit) {
            Ok(admitted) => match self.with_other_bits(&admitted)? {
                Some(other) => {
                    let reason = format!("an invariant call has other bits than under {other}");
                    // The worker has made it an entrant.
                    self.close();
                    Ok(Err(Rejection::new(Cause::Wrong, reason)))
                }
                None => Ok(Ok(admitted)),
            },
            Err(Setback::Rejected(rejection)) => {
                if rejection.cause == Cause::Wrong || rejection.spoils_the_process() {
                    self.close();
                }
                Ok(Err(rejection))
            }
            Err(other) => Err(other),
        }
    }

    /// The first config that was found right, if the call is invariant and this one's bits differ from its.
    fn with_other_bits(&self, admitted: &Admitted) -> Result<Option<&Config>, Setback> {
        let is_invariant = self.venue.job.1.problem()?.is_invariant();
        let first =
            self.candidates.iter().find_map(|it| Some((&it.config, it.verdict.as_ref().ok()?.digest)));
        Ok(first.filter(|&(_, digest)| is_invariant && digest != admitted.inspected.digest).map(|it| it.0))
    }

    fn open(&mut self) -> Result<(), Setback> {
        if mem::replace(&mut self.is_open, true) {
            return Ok(());
        }
        let forward = match self.venue.job.1.forward_program(&self.venue.worker.facts().target())? {
            Some(program) => Some(self.build(&Arc::new(program))?.map_err(Setback::Rejected)?),
            None => None,
        };
        let Venue { worker, job, next, inspector, time_limit } = &mut self.venue;
        let cubins: Vec<_> = [*inspector].into_iter().chain(forward.iter().flat_map(Built::cubins)).collect();
        worker.turn_to(*job, *next)?;
        // Whatever went wrong, the next job gets a sound process.
        worker.ask(&Request::Open, &cubins, *time_limit + OPENING_LIMIT).inspect_err(|_| worker.dismiss())
    }

    fn close(&mut self) {
        self.is_open = false;
        let is_sound = |entrant: &Entrant| self.candidates[entrant.candidate].verdict.is_ok();
        self.returning.extend(self.entrants.drain(..).rev().filter(is_sound));
    }

    fn ask_for_lap(&mut self, order: &[usize]) -> Result<Vec<f64>, Setback> {
        let usual_us: f64 = order.iter().map(|&entrant| self.entrants[entrant].call_us.max(ROUND_US)).sum();
        let limit = self.venue.time_limit + Duration::from_micros((4.0 * usual_us) as u64);
        let times = self.venue.worker.ask(&Request::Lap(order.to_vec()), &[], limit);
        if let Err(Setback::Rejected(rejection)) = &times {
            match *order {
                [only] => self.candidates[self.entrants[only].candidate].verdict = Err(rejection.clone()),
                _ => {
                    tracing::warn!("{}: a candidate {rejection}; racing again", self.venue.job.1.workload);
                    self.one_at_a_time = true;
                }
            }
        }
        times
    }
}

impl Track for Contest<'_> {
    type Error = Setback;

    fn lap(&mut self, order: &[usize]) -> Result<Vec<f64>, Setback> {
        let parts = order.chunks(if self.one_at_a_time { 1 } else { order.len() });
        Ok(parts.map(|part| self.ask_for_lap(part)).collect::<Result<Vec<_>, _>>()?.concat())
    }
}
