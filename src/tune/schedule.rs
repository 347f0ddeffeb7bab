//! Shares a budget out among the jobs.
//!
//! Each job is due at a moment fixed at the start, so the time that one leaves goes to the next, and
//! the compiler knows long before which kernels would come too late.

use std::time::{Duration, Instant};

use super::race::USUAL_US;

/// The part of a budget that is for writing the results, and for a last race that runs over.
const RESERVE: f64 = 0.05;
/// The part of the rest that the first jobs have on top of their share, as nothing is compiled yet.
const HEAD_START: f64 = 0.1;
/// With less than this a job measures too little to store, so later ones are left for another run.
const SHORTEST_SHARE: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    pub budget: Option<Budget>,
    /// How long checking one candidate may take, in place of a limit that suits the problem.
    pub candidate: Option<Duration>,
}

#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub start: Instant,
    pub length: Duration,
}

#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    first_start: Instant,
    share: Duration,
    gpus: usize,
    last_due: Instant,
    /// All work stops here, finished or not.
    pub end: Instant,
}

/// One job's time.
#[derive(Clone, Copy, Debug)]
pub struct Slot {
    /// After this only starters are admitted.
    pub closes: Instant,
    pub due: Instant,
}

impl Schedule {
    pub fn new(budget: Budget, now: Instant, jobs: usize, gpus: usize) -> Self {
        let last_due = budget.start + budget.length.mul_f64(1.0 - RESERVE);
        let left = last_due.saturating_duration_since(now);
        let share = left.mul_f64(1.0 - HEAD_START) / jobs.div_ceil(gpus).max(1) as u32;
        Self {
            first_start: now + left.mul_f64(HEAD_START),
            share: share.max(SHORTEST_SHARE),
            gpus,
            last_due,
            end: budget.start + budget.length,
        }
    }

    pub fn slot(&self, job: usize) -> Slot {
        let due = self.last_due.min(self.first_start + self.share * (job / self.gpus + 1) as u32);
        let racing = self.share.mul_f64(0.6).min(Duration::from_micros(USUAL_US as u64));
        Slot { closes: due.checked_sub(racing).unwrap_or(due), due }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// When each job is due, in tenths of a second.
    fn dues(seconds: u64, jobs: usize, gpus: usize) -> Vec<u64> {
        let start = Instant::now();
        let schedule =
            Schedule::new(Budget { start, length: Duration::from_secs(seconds) }, start, jobs, gpus);
        (0..jobs).map(|job| ((schedule.slot(job).due - start).as_secs_f64() * 10.0).round() as u64).collect()
    }

    #[test]
    fn jobs_on_different_gpus_share_a_slot() {
        assert_eq!(dues(100, 3, 1), [380, 665, 950]);
        assert_eq!(dues(100, 5, 2), [380, 380, 665, 665, 950]);
    }

    #[test]
    fn too_short_a_budget_goes_to_the_first_jobs() {
        assert_eq!(dues(2, 100, 1)[..6], [6, 10, 14, 18, 19, 19]);
    }
}
