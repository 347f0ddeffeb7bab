//! Finds the fastest of many entrants on a chip whose clock will not hold still.
//!
//! At its power limit a GPU's clock swings by a tenth within tenths of a second, which is more than
//! separates good candidates. So every entrant runs for one short round in each lap, in a fresh order,
//! and its mean counts. A heat drops those that are clearly behind; a final times the rest afresh, so
//! that the luck which brought an entrant there is no part of its result.

use crate::error::Result;

/// How long one entrant runs at a time, in microseconds, unless a single call takes longer.
pub const ROUND_US: f64 = 4_000.0;
/// A chip that was idle runs above its sustained clock for about a tenth of a second.
const WARM_UP_US: f64 = 120_000.0;
const HEAT_US: f64 = 600_000.0;
const FINAL_US: f64 = 800_000.0;
const FINAL_LAPS: std::ops::RangeInclusive<usize> = 4..=40;
const FINALISTS: usize = 5;
/// How far behind the leader an entrant may be after each lap of the heat. Means settle as laps add up.
const MARGINS: [f64; 8] = [1.30, 1.18, 1.12, 1.09, 1.07, 1.06, 1.05, 1.04];

/// What the race needs of a device.
pub trait Track {
    /// Runs one round of each of these entrants, back to back, and gives each one's microseconds a call.
    fn lap(&mut self, order: &[usize]) -> Result<Vec<f64>>;
}

/// One entrant's mean microseconds a call in each stage that it ran in.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Timing {
    pub heat_us: Option<f64>,
    pub final_us: Option<f64>,
}

/// Times `count` entrants. The `seeded` ones reach the final however slow they are.
pub fn race(track: &mut impl Track, count: usize, seeded: &[usize]) -> Result<Vec<Timing>> {
    if count == 0 {
        return Ok(Vec::new());
    }
    // The order need only be unrelated to the clock's swings, so it may as well repeat.
    let mut shuffler = fastrand::Rng::with_seed(count as u64);
    let mut field: Vec<usize> = (0..count).collect();

    let mut warm_up = Stage::new(count);
    while warm_up.elapsed_us < WARM_UP_US {
        warm_up.lap(track, &[0], &mut shuffler)?;
    }

    let mut heat = Stage::new(count);
    for margin in MARGINS {
        let unseeded = field.iter().filter(|entrant| !seeded.contains(entrant)).count();
        if unseeded <= FINALISTS || heat.elapsed_us >= HEAT_US {
            break;
        }
        heat.lap(track, &field, &mut shuffler)?;
        let mean = |entrant: usize| heat.mean_us(entrant).unwrap_or(f64::INFINITY);
        field.sort_by(|&one, &other| mean(one).total_cmp(&mean(other)));
        let limit = margin * mean(field[0]);
        // The second always stays: a record names its runner-up.
        field.truncate(field.partition_point(|&entrant| mean(entrant) <= limit).max(2));
    }
    field.retain(|entrant| !seeded.contains(entrant));
    field.truncate(FINALISTS);
    field.extend(seeded);

    let mut last = Stage::new(count);
    for lap in 0..*FINAL_LAPS.end() {
        if lap >= *FINAL_LAPS.start() && last.elapsed_us >= FINAL_US {
            break;
        }
        last.lap(track, &field, &mut shuffler)?;
    }
    let timing = |entrant| Timing { heat_us: heat.mean_us(entrant), final_us: last.mean_us(entrant) };
    Ok((0..count).map(timing).collect())
}

struct Stage {
    /// For each entrant, the sum of its times and the number of its rounds.
    totals: Vec<(f64, u32)>,
    elapsed_us: f64,
}

impl Stage {
    fn new(count: usize) -> Self {
        Self { totals: vec![(0.0, 0); count], elapsed_us: 0.0 }
    }

    fn lap(&mut self, track: &mut impl Track, field: &[usize], shuffler: &mut fastrand::Rng) -> Result<()> {
        let mut order = field.to_vec();
        shuffler.shuffle(&mut order);
        for (us, entrant) in track.lap(&order)?.into_iter().zip(order) {
            let (sum, rounds) = &mut self.totals[entrant];
            *sum += us;
            *rounds += 1;
            self.elapsed_us += us.max(ROUND_US);
        }
        Ok(())
    }

    fn mean_us(&self, entrant: usize) -> Option<f64> {
        let (sum, rounds) = self.totals[entrant];
        (rounds > 0).then(|| sum / f64::from(rounds))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::error;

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
            race(self, self.true_us.len(), seeded).unwrap()
        }
    }

    impl<Clock: Fn(f64) -> f64> Track for Scripted<Clock> {
        fn lap(&mut self, order: &[usize]) -> Result<Vec<f64>> {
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
    fn forty_entrants_take_two_seconds_or_three_if_calls_are_long() {
        for (us, limit_us) in [(5.0, 2e6), (3_500.0, 2e6), (30_000.0, 3e6)] {
            let mut device = Scripted::new(close_field(11, us), |_| 1.0);
            assert_eq!(winner(&device.race(&[0])), 11);
            assert!(device.now_us < limit_us, "calls of {us} µs took {} µs", device.now_us);
        }
    }

    #[test]
    fn a_device_error_ends_the_race() {
        struct Broken;
        impl Track for Broken {
            fn lap(&mut self, _: &[usize]) -> Result<Vec<f64>> {
                Err(error!(Driver, "illegal address"))
            }
        }
        assert_eq!(race(&mut Broken, 3, &[0]).unwrap_err().to_string(), "illegal address");
        assert_eq!(race(&mut Broken, 0, &[]).unwrap(), []);
    }
}
