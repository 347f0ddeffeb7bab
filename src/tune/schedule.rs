//! Shares a budget out among the jobs.
//!
//! Each job is due at a moment fixed at the start, so the time that one leaves goes to the next, and
//! the compiler knows long before which kernels would come too late.

use std::time::{Duration, Instant};

use super::race::USUAL_US;

/// For writing the results, ending the workers, and a last race that runs over.
const RESERVE: Part = Part { share: 0.05, least: Duration::from_millis(600) };
/// What the first jobs have on top of their share, as nothing is compiled yet.
const HEAD_START: Part = Part { share: 0.1, least: Duration::from_secs(3) };
/// With less than this a job measures too little to store, so later ones are left for another run.
const SHORTEST_SHARE: Duration = Duration::from_millis(400);

/// A share of some time, for work that takes a while however little time there is.
struct Part {
    share: f64,
    least: Duration,
}

impl Part {
    /// Never more than half.
    fn of(&self, whole: Duration) -> Duration {
        whole.mul_f64(self.share).max(self.least).min(whole / 2)
    }
}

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
        let last_due = budget.start + (budget.length - RESERVE.of(budget.length));
        let left = last_due.saturating_duration_since(now);
        let share = (left - HEAD_START.of(left)) / jobs.div_ceil(gpus).max(1) as u32;
        Self {
            first_start: now + HEAD_START.of(left),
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
        assert_eq!(dues(4, 100, 1)[..6], [21, 25, 29, 33, 34, 34]);
    }

    #[test]
    fn a_short_budget_leaves_time_to_compile_at_its_start_and_to_write_at_its_end() {
        assert_eq!(dues(9, 3, 1), [48, 66, 84]);
    }
}
