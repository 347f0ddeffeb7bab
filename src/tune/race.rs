//! Finds the fastest of many entrants on a chip whose clock will not hold still.
//!
//! At its power limit a GPU's clock swings by a tenth within tenths of a second, which is more than
//! separates good candidates. So every entrant runs for one short round in each lap, in a fresh order,
//! and its mean counts. A heat drops those that are clearly behind; a final times the rest afresh, so
//! that the luck which brought an entrant there is no part of its result.

use std::time::Duration;

/// How long one entrant runs at a time, in microseconds, unless a single call takes longer.
pub const ROUND_US: f64 = 4_000.0;
/// A chip that was idle runs above its sustained clock for about a tenth of a second.
const WARM_UP_US: f64 = 120_000.0;
const HEAT_US: f64 = 400_000.0;
const FINAL_US: f64 = 600_000.0;
/// How long a race takes if it neither is hurried nor settles early.
pub const USUAL_US: f64 = WARM_UP_US + HEAT_US + FINAL_US;
/// In an exhaustive race, each entrant's part of the heat.
const EXHAUSTIVE_US: f64 = 250_000.0;
/// The least share of its usual length that a hurried race keeps.
const MOST_HURRIED: f64 = 0.15;

const FINALISTS: usize = 5;
/// How far behind the leader an entrant may be after each lap of the heat. Means settle as laps add up.
const MARGINS: [f64; 8] = [1.30, 1.18, 1.12, 1.09, 1.07, 1.06, 1.05, 1.04];
const FEWEST_LAPS: usize = 4;
/// After so many laps and so long, a finalist retires once it cannot be faster than the leader by more
/// than a negligible share, within so many standard errors.
const SETTLING_LAPS: usize = 8;
const SETTLING_US: f64 = 200_000.0;
const NEGLIGIBLE: f64 = 0.005;
const STANDARD_ERRORS: f64 = 3.0;

/// What the race needs of a device.
pub trait Track {
    type Error;

    /// Runs one round of each of these entrants, back to back, and gives each one's microseconds a call.
    fn lap(&mut self, order: &[usize]) -> Result<Vec<f64>, Self::Error>;
}

/// One entrant's mean microseconds a call in each stage that it ran in.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Timing {
    pub heat_us: Option<f64>,
    pub final_us: Option<f64>,
}

pub struct Rules {
    count: usize,
    /// These reach the final however slow they are.
    seeded: Vec<usize>,
    /// Nobody leaves the heat early, and no stage ends early.
    is_exhaustive: bool,
    warm_up_us: f64,
    heat_us: f64,
    final_us: f64,
    /// Whether its stages are shortened to fit the time that is left.
    pub is_hurried: bool,
}

impl Rules {
    pub fn new(count: usize, seeded: Vec<usize>, is_exhaustive: bool, left: Option<Duration>) -> Self {
        let stages =
            [WARM_UP_US, if is_exhaustive { count as f64 * EXHAUSTIVE_US } else { HEAT_US }, FINAL_US];
        let left_us = left.map_or(f64::INFINITY, |left| left.as_micros() as f64).max(MOST_HURRIED * USUAL_US);
        let share = (left_us / stages.iter().sum::<f64>()).min(1.0);
        let [warm_up_us, heat_us, final_us] = stages.map(|us| share * us);
        Self { count, seeded, is_exhaustive, warm_up_us, heat_us, final_us, is_hurried: share < 1.0 }
    }
}

/// About how long the most hurried race takes, of entrants whose calls take so many microseconds.
pub fn shortest(calls_us: impl Iterator<Item = f64>) -> Duration {
    let rounds: Vec<_> = calls_us.map(|us| us.max(ROUND_US)).collect();
    let last: f64 = rounds.iter().take(FINALISTS + 1).sum();
    Duration::from_micros((rounds.iter().sum::<f64>() + FEWEST_LAPS as f64 * last) as u64)
}

pub fn race<T: Track>(track: &mut T, rules: &Rules) -> Result<Vec<Timing>, T::Error> {
    let Rules { count, ref seeded, is_exhaustive, .. } = *rules;
    if count == 0 {
        return Ok(Vec::new());
    }
    // The order need only be unrelated to the clock's swings, so it may as well repeat.
    let mut shuffler = fastrand::Rng::with_seed(count as u64);
    let mut field: Vec<usize> = (0..count).collect();

    let mut warm_up = Stage::new(count);
    while warm_up.elapsed_us < rules.warm_up_us {
        warm_up.lap(track, &[0], &mut shuffler)?;
    }

    let mut heat = Stage::new(count);
    let is_heat_over = |heat: &Stage, field: &[usize]| match is_exhaustive {
        true => heat.elapsed_us >= rules.heat_us && (heat.laps >= FEWEST_LAPS || rules.is_hurried),
        false => {
            let unseeded = field.iter().filter(|entrant| !seeded.contains(entrant)).count();
            heat.elapsed_us >= rules.heat_us || heat.laps == MARGINS.len() || unseeded <= FINALISTS
        }
    };
    while !is_heat_over(&heat, &field) {
        heat.lap(track, &field, &mut shuffler)?;
        heat.rank(&mut field);
        if !is_exhaustive {
            let limit = MARGINS[heat.laps - 1] * mean(&heat.times[field[0]]);
            // The second always stays: a record names its runner-up.
            field.truncate(field.partition_point(|&entrant| mean(&heat.times[entrant]) <= limit).max(2));
        }
    }
    field.retain(|entrant| !seeded.contains(entrant));
    field.truncate(FINALISTS);
    field.extend(seeded);

    let finals = run_final(track, rules, field, &mut shuffler)?;
    let timing = |(entrant, final_us)| Timing { heat_us: heat.mean_us(entrant), final_us };
    Ok(finals.into_iter().enumerate().map(timing).collect())
}

/// Each finalist's time. Those that are no threat retire, which leaves the laps to the close ones.
fn run_final<T: Track>(
    track: &mut T,
    rules: &Rules,
    mut field: Vec<usize>,
    shuffler: &mut fastrand::Rng,
) -> Result<Vec<Option<f64>>, T::Error> {
    let (mut last, mut retired) = (Stage::new(rules.count), Vec::new());
    while last.laps < FEWEST_LAPS || last.elapsed_us < rules.final_us {
        last.lap(track, &field, shuffler)?;
        last.rank(&mut field);
        if !rules.is_exhaustive && last.laps >= SETTLING_LAPS && last.elapsed_us >= SETTLING_US {
            let leader = field[0];
            let beaten = field.extract_if(1.., |&mut entrant| !last.is_threat(entrant, leader));
            retired.extend(beaten.map(|it| (it, leader, mean(&last.times[it]) / mean(&last.times[leader]))));
            if field.len() == 1 {
                break;
            }
        }
    }
    let mut times: Vec<_> = (0..rules.count).map(|entrant| last.mean_us(entrant)).collect();
    // The clock has moved on since, so each keeps its distance from the one that beat it.
    for (entrant, leader, ratio) in retired.into_iter().rev() {
        times[entrant] = times[leader].map(|us| us * ratio);
    }
    Ok(times)
}

struct Stage {
    /// For each entrant, its time in each lap that it ran.
    times: Vec<Vec<f64>>,
    laps: usize,
    elapsed_us: f64,
}

impl Stage {
    fn new(count: usize) -> Self {
        Self { times: vec![Vec::new(); count], laps: 0, elapsed_us: 0.0 }
    }

    fn lap<T: Track>(
        &mut self,
        track: &mut T,
        field: &[usize],
        shuffler: &mut fastrand::Rng,
    ) -> Result<(), T::Error> {
        let mut order = field.to_vec();
        shuffler.shuffle(&mut order);
        for (us, entrant) in track.lap(&order)?.into_iter().zip(order) {
            self.times[entrant].push(us);
            self.elapsed_us += us.max(ROUND_US);
        }
        self.laps += 1;
        Ok(())
    }

    fn mean_us(&self, entrant: usize) -> Option<f64> {
        Some(&self.times[entrant]).filter(|times| !times.is_empty()).map(|times| mean(times))
    }

    fn rank(&self, field: &mut [usize]) {
        field.sort_by(|&one, &other| mean(&self.times[one]).total_cmp(&mean(&self.times[other])));
    }

    /// Compares within each lap, where the clock is much the same for both.
    fn is_threat(&self, entrant: usize, leader: usize) -> bool {
        let (own, best) = (&self.times[entrant], &self.times[leader]);
        let gaps: Vec<_> = own.iter().zip(best).map(|(own, best)| own - best).collect();
        let (gap, laps) = (mean(&gaps), gaps.len() as f64);
        let variance = gaps.iter().map(|it| (it - gap).powi(2)).sum::<f64>() / (laps - 1.0);
        gap - STANDARD_ERRORS * (variance / laps).sqrt() < -NEGLIGIBLE * mean(best)
    }
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use super::*;

    /// A device whose entrants have known times, stretched by a clock that depends on the time of day.
    struct Scripted<Clock> {
        true_us: Vec<f64>,
        slowdown: Clock,
        now_us: f64,
        rounds: Vec<u32>,
    }

    impl<Clock: Fn(f64) -> f64> Scripted<Clock> {
        fn new(true_us: Vec<f64>, slowdown: Clock) -> Self {
            Self { rounds: vec![0; true_us.len()], true_us, slowdown, now_us: 0.0 }
        }

        fn race(&mut self, seeded: &[usize]) -> Vec<Timing> {
            race(self, &Rules::new(self.true_us.len(), seeded.to_vec(), false, None)).unwrap()
        }
    }

    impl<Clock: Fn(f64) -> f64> Track for Scripted<Clock> {
        type Error = Infallible;

        fn lap(&mut self, order: &[usize]) -> Result<Vec<f64>, Infallible> {
            let round = |&entrant: &usize| {
                let us = self.true_us[entrant] * (self.slowdown)(self.now_us);
                self.now_us += us.max(ROUND_US);
                self.rounds[entrant] += 1;
                us
            };
            Ok(order.iter().map(round).collect())
        }
    }

    fn winner(timings: &[Timing]) -> usize {
        let finalists =
            timings.iter().enumerate().filter_map(|(index, timing)| Some((index, timing.final_us?)));
        finalists.min_by(|one, other| one.1.total_cmp(&other.1)).unwrap().0
    }

    /// Forty entrants from 2% to 41% behind the one at `best`.
    fn close_field(best: usize, us: f64) -> Vec<f64> {
        (0..40).map(|entrant| us * if entrant == best { 1.0 } else { 1.02 + 0.01 * entrant as f64 }).collect()
    }

    #[test]
    fn a_lead_of_two_percent_survives_a_clock_that_swings_by_ten() {
        for period_us in [24_000.0, 48_000.0, 160_000.0, 300_000.0] {
            for best in 0..40 {
                let swing = |now: f64| 1.0 + 0.05 * (std::f64::consts::TAU * now / period_us).sin();
                let timings = Scripted::new(close_field(best, 500.0), swing).race(&[0]);
                assert_eq!(winner(&timings), best, "with a period of {period_us} µs");
            }
        }
    }

    #[test]
    fn the_boost_after_idling_is_in_no_result() {
        let boost = |now: f64| if now < 100_000.0 { 0.85 } else { 1.0 };
        for timing in Scripted::new(vec![500.0; 8], boost).race(&[0]) {
            assert!(
                [timing.heat_us, timing.final_us].into_iter().flatten().all(|us| us == 500.0),
                "{timing:?}"
            );
        }
    }

    #[test]
    fn a_slow_entrant_runs_once_unless_it_is_seeded() {
        let mut true_us = close_field(7, 500.0);
        (true_us[0], true_us[20]) = (1_500.0, 1_500.0);
        let mut device = Scripted::new(true_us, |_| 1.0);
        let timings = device.race(&[0]);
        assert_eq!(device.rounds[20], 1);
        assert_eq!(timings[20], Timing { heat_us: Some(1_500.0), final_us: None });
        assert_eq!(timings[0].final_us, Some(1_500.0));
    }

    #[test]
    fn a_runaway_winner_still_has_a_runner_up() {
        let timings =
            Scripted::new((1..=9).map(|place| 100.0 * f64::from(place)).collect(), |_| 1.0).race(&[0]);
        assert_eq!(timings[1].final_us, Some(200.0));
    }

    #[test]
    fn a_small_field_goes_straight_to_the_final() {
        let timings = Scripted::new(vec![30.0, 10.0, 90.0], |_| 1.0).race(&[0]);
        assert_eq!(timings, [30.0, 10.0, 90.0].map(|us| Timing { heat_us: None, final_us: Some(us) }));
    }

    #[test]
    fn forty_entrants_take_a_second_or_three_if_calls_are_long() {
        for (us, limit_us) in [(5.0, 1e6), (3_500.0, 1e6), (30_000.0, 3.2e6)] {
            let mut device = Scripted::new(close_field(11, us), |_| 1.0);
            assert_eq!(winner(&device.race(&[0])), 11);
            assert!(device.now_us < limit_us, "calls of {us} µs took {} µs", device.now_us);
        }
    }

    #[test]
    fn a_final_goes_on_only_while_noise_hides_the_winner() {
        let length = |noise: f64| {
            let jitter = |now: f64| 1.0 + noise * fastrand::Rng::with_seed(now as u64).fork().f64();
            let mut device = Scripted::new(vec![500.0, 501.0, 502.0], jitter);
            device.race(&[0]);
            device.now_us - WARM_UP_US
        };
        assert!(length(0.002) < 1.1 * SETTLING_US && length(0.1) >= FINAL_US);
    }

    #[test]
    fn a_finalist_that_retires_before_the_clock_drops_is_still_behind() {
        let clock = |now: f64| {
            let jitter = 0.04 * fastrand::Rng::with_seed(now as u64).fork().f64();
            jitter + if now < WARM_UP_US + 1.2 * SETTLING_US { 1.0 } else { 1.3 }
        };
        let mut device = Scripted::new(vec![500.0, 500.0, 550.0], clock);
        let times: Vec<_> = device.race(&[0]).iter().map(|timing| timing.final_us.unwrap()).collect();
        assert!(
            device.rounds[2] < device.rounds[1] && (1.08..1.12).contains(&(times[2] / times[1])),
            "{times:?}"
        );
    }

    #[test]
    fn a_hurried_race_fits_the_time_that_is_left() {
        for is_exhaustive in [false, true] {
            let mut device = Scripted::new(close_field(11, 500.0), |_| 1.0);
            let rules = Rules::new(40, vec![0], is_exhaustive, Some(Duration::from_millis(500)));
            assert_eq!(winner(&race(&mut device, &rules).unwrap()), 11);
            assert!(rules.is_hurried && device.now_us < 650_000.0, "{}", device.now_us);
        }
    }

    #[test]
    fn the_usual_race_lands_near_the_exhaustive_one_in_a_quarter_of_its_time() {
        for seed in 0..50 {
            let mut random = fastrand::Rng::with_seed(seed);
            let true_us: Vec<_> = (0..30).map(|_| 500.0 * (1.0 + 0.3 * random.f64().powi(2))).collect();
            let clock = |now: f64| {
                1.0 + 0.05 * (now / 25_000.0).sin() + 0.02 * fastrand::Rng::with_seed(now as u64).fork().f64()
            };
            let [(usual_us, usual_took), (best_us, took)] = [false, true].map(|is_exhaustive| {
                let mut device = Scripted::new(true_us.clone(), clock);
                let timings = race(&mut device, &Rules::new(30, vec![0], is_exhaustive, None)).unwrap();
                (true_us[winner(&timings)], device.now_us)
            });
            assert!(
                usual_us < 1.02 * best_us && usual_took < took / 4.0,
                "seed {seed}: {usual_us}, {best_us}"
            );
        }
    }
}
