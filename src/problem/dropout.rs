//! Which weights dropout keeps. `templates/attention/dropout.cuh` draws the same numbers.

/// Each weight draws 16 bits from Philox-2×32. A draw serves the four weights of queries `q` and
/// `q + 8` on keys `k` and `k + 8`, which one thread holds whether or not the scores are transposed.
#[derive(Clone, Copy, Debug)]
pub struct Dropout {
    /// A weight is kept if its draw is at least this.
    pub threshold: u32,
    /// What kept weights are multiplied by.
    pub gain: f32,
}

impl Dropout {
    pub fn of(rate: f32) -> Self {
        let threshold = ((f64::from(rate) * 65536.0).round() as u32).min(65535);
        Self { threshold, gain: if rate < 1.0 { (1.0 - rate).recip() } else { 0.0 } }
    }

    /// Which of a matrix's (query, key) pairs are kept. `matrix` is `batch * heads + head`.
    pub fn keeps(self, [seed, offset]: [u64; 2], matrix: u32) -> impl Fn(u32, u32) -> bool {
        let halves = |word: u64| [word as u32, (word >> 32) as u32];
        let ([seed_low, seed_high], offset) = (halves(seed), halves(offset));
        let [first, second] = philox(philox(offset, seed_low), seed_high);
        let [key, start] = philox([first ^ matrix, second], seed_low);
        move |query, column| {
            let words = philox([query & !8, (column & !8).wrapping_add(start)], key);
            let word = words[(query / 8 % 2) as usize];
            (word << (column / 8 % 2 * 16)) >> 16 >= self.threshold
        }
    }
}

fn philox([mut first, mut second]: [u32; 2], key: u32) -> [u32; 2] {
    const ROUNDS: u32 = 7;
    for round in 0..ROUNDS {
        let product = u64::from(first) * 0xd256_d193;
        let round_key = key.wrapping_add(round.wrapping_mul(0x9e37_79b9));
        (first, second) = ((product >> 32) as u32 ^ round_key ^ second, product as u32);
    }
    [first, second]
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIDE: u32 = 1024;

    /// How many standard deviations the count of `event` lies from that of independent draws.
    fn deviation(chance: f64, event: impl Fn(u32, u32) -> bool) -> f64 {
        let draws = f64::from(SIDE * SIDE);
        let count = (0..SIDE * SIDE).filter(|at| event(at / SIDE, at % SIDE)).count() as f64;
        ((count - draws * chance) / (draws * chance * (1.0 - chance)).sqrt()).abs()
    }

    #[test]
    fn the_rate_is_true() {
        for rate in [0.001, 0.1, 0.5, 0.9] {
            let dropout = Dropout::of(rate);
            assert!((f64::from(dropout.threshold) / 65536.0 - f64::from(rate)).abs() <= 0.5_f64.powi(16));
            let chance = 1.0 - f64::from(dropout.threshold) / 65536.0;
            assert!(deviation(chance, dropout.keeps([0, 0], 0)) < 4.0, "{rate}");
        }
        assert_eq!(Dropout::of(1.0).gain, 0.0);
    }

    #[test]
    fn neighbours_heads_seeds_and_offsets_are_independent() {
        let half = Dropout::of(0.5);
        let keeps = half.keeps([1, 0], 0);
        for (down, across) in [(0, 1), (1, 0), (1, 1), (0, 8), (8, 0), (8, 8), (0, 16), (16, 0), (64, 64)] {
            let agree = |query, key| keeps(query, key) == keeps(query + down, key + across);
            assert!(deviation(0.5, agree) < 4.0, "{down} down and {across} across");
        }
        for (seed, matrix) in
            [([1, 0], 1), ([2, 0], 0), ([1 | 1 << 32, 0], 0), ([1, 1], 0), ([1, 1 << 32], 0)]
        {
            let other = half.keeps(seed, matrix);
            assert!(deviation(0.5, |query, key| keeps(query, key) == other(query, key)) < 4.0, "{seed:?}");
        }
    }
}
