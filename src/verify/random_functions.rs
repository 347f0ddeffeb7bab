//! Random functions, for property tests.

use fastrand::Rng;

use crate::{
    function::Expr,
    problem::{DType, ProblemBuilder},
};

/// What every drawn function may read. No size fits an index, so that many are out of range.
pub fn with_captures(builder: ProblemBuilder) -> ProblemBuilder {
    builder.table(DType::F32, &[3, 17]).table(DType::I32, &[50]).number(7).number(0.75)
}

/// Continuous in the score and in table 0, with values and slopes of a size that rounding does not swamp.
pub fn score(random: &mut Rng) -> Expr {
    Expr::score() * 0.5 + real(random, 3) + real(random, 2)
}

/// True for about half of the scores, and decided by integers alone.
pub fn keep(random: &mut Rng) -> Expr {
    let mut distance = || (Expr::query() - Expr::key()).abs().less_than(random.i32(1..90));
    let (near, nearer) = (distance(), distance());
    (truth(random, 3) | near) ^ nearer & truth(random, 1)
}

fn real(random: &mut Rng, depth: u32) -> Expr {
    if depth == 0 {
        return match random.u8(..6) {
            0 => Expr::number(1),
            1 => (whole(random, 1) % 9) / 4,
            2 | 3 => Expr::table(0, [Expr::head(), whole(random, 1)]),
            _ => Expr::score(),
        };
    }
    let [x, y] = [(); 2].map(|()| {
        let below = random.u32(..depth);
        real(random, below)
    });
    let positive = |it: Expr| it.pow(2) + 1.5;
    match random.u8(..20) {
        0 => x + y,
        1 => x - y,
        2 => x * y.tanh(),
        3 => x / positive(y),
        4 => -x,
        5 => x.abs(),
        6 => (-positive(x)).exp(),
        7 => x.cos().exp2(),
        8 => positive(x).log(),
        9 => positive(x).log2(),
        10 => positive(x).sqrt(),
        11 => x.sin(),
        12 => x.erf(),
        13 => x.min(y),
        14 => x.max(y),
        15 => (x.tanh() + 2).pow(y.sin()),
        16 => x.clamp(-0.625, 1.125),
        17 => x.pow(2).log_1p(),
        18 => x.tanh().exp_m1(),
        _ => truth(random, 1).select(x, y),
    }
}

fn whole(random: &mut Rng, depth: u32) -> Expr {
    if depth == 0 {
        return match random.u8(..10) {
            0 => Expr::batch() + Expr::head(),
            1 => Expr::keys() - Expr::queries(),
            2 => Expr::number(0),
            3 => random.i32(-9..40).into(),
            4..7 => Expr::query(),
            _ => Expr::key(),
        };
    }
    let [x, y] = [(); 2].map(|()| whole(random, depth - 1));
    match random.u8(..16) {
        0 => x + y,
        1 | 2 => x - y,
        3 => x * y,
        4 => x.floor_div(y),
        5 => x % y,
        6 => (x - y).floor_div(Expr::number(0)),
        7 => (x - y) % Expr::number(0),
        8 => x ^ !y,
        9 => (x << (y % 40)) >> 3,
        10 => x.min(y),
        11 => (-x).max(y - 99).abs(),
        12 => ((x.long() * y * 1_000_000_007_i64) % 1013).int(),
        13 => (((x - y.clone()) / 3).floor() + (y * 0.5 % -2.5).floor_div(0.1)).int(),
        14 => Expr::table(1, [x - y]),
        _ => truth(random, depth - 1).select(x, y),
    }
}

fn truth(random: &mut Rng, depth: u32) -> Expr {
    let [x, y] = [(); 2].map(|()| whole(random, depth.min(2)));
    match random.u8(..if depth == 0 { 5 } else { 8 }) {
        0 => x.less_than(y),
        1 => x.at_least(y),
        2 => (x % 3).equals(y % 3),
        3 => (x & 1).differs_from(y & 1),
        4 => (x * 0.3).greater_than(y / 4),
        5 => !truth(random, depth - 1),
        6 => x.at_most(y) & truth(random, depth - 1),
        _ => (x % 5).bool() ^ truth(random, depth - 1),
    }
}
