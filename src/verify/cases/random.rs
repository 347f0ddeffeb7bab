//! Shapes, strides and masks drawn from a seed.

use fastrand::Rng;

use super::{BACKWARD, Case, masks::trained};
use crate::{
    problem::{Causal, DType, Operand, Problem},
    verify::case::Storage,
};

const COUNT: u64 = 96;
const BACKWARD_COUNT: u64 = 32;

pub fn cases() -> Vec<Case> {
    (0..COUNT).map(|seed| draw(seed, [400, 600], &mut Rng::with_seed(seed).fork())).collect()
}

pub fn backward_cases() -> Vec<Case> {
    let case = |seed| {
        let random = &mut Rng::with_seed(COUNT + seed).fork();
        let mut case = draw(seed, [280, 400], random).change(|it| it.backward());
        for operand in [Operand::OutGrad, Operand::QGrad, Operand::KGrad, Operand::VGrad] {
            case = case.stored(&[operand], storage(random, operand == Operand::OutGrad));
        }
        let axes: Vec<_> = (0..3).filter(|_| random.bool()).collect();
        case = if seed % 16 == 6 { trained(case, &axes) } else { case };
        case = if random.bool() { case.with_lse_grad() } else { case };
        case.named(format!("seed_{seed:02}::{}", BACKWARD.name))
    };
    (0..BACKWARD_COUNT).map(case).collect()
}

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

/// Tiny, beside the edge of a tile, or anything.
fn length(random: &mut Rng, most: usize) -> usize {
    match random.u8(..3) {
        0 => random.usize(1..=9),
        1 => 64 * random.usize(1..=most / 64) + random.usize(..3) - 1,
        _ => random.usize(1..=most),
    }
}

/// Rows stay aligned, as `layout` has the other cases and each would cost a compile here.
fn storage(random: &mut Rng, may_broadcast: bool) -> Storage {
    let mut order = [0, 1, 2, 3];
    random.shuffle(&mut order[..3]);
    let padding = [0, random.u32(..2), random.u32(..4), 8 * random.u32(..3)];
    let broadcast = [0, 1, 2, 3].map(|axis| may_broadcast && axis < 2 && random.u8(..8) == 0);
    Storage { order, padding, broadcast, ..Storage::CONTIGUOUS }
}

fn draw(seed: u64, most_lengths: [usize; 2], random: &mut Rng) -> Case {
    let (batch, heads_kv, group) = (random.usize(1..=3), random.usize(1..=2), pick(random, &[1, 1, 2, 3]));
    let [len_q, len_k] = most_lengths.map(|most| length(random, most));
    let corner = pick(random, &[Causal::TopLeft, Causal::BottomRight]);
    let (before, after) = (length(random, 200), length(random, 64));
    let key_lengths: Vec<_> = (0..batch).map(|_| random.i32(-1..=len_k as i32 + 1)).collect();

    let builder =
        Problem::builder(DType::Bf16, [batch, heads_kv * group, len_q, 64]).heads_kv(heads_kv).len_k(len_k);
    let case = Case::new(format!("seed_{seed:02}"), builder.scale(pick(random, &[0.125, 0.125, 0.4, -0.1])));
    let mut case = match seed % 8 {
        0 => case,
        1 => case.change(|it| it.causal(corner)),
        2 => case.change(|it| it.window(before, after)),
        3 => {
            case.change(|it| it.causal(Causal::BottomRight).window(before, 0)).with_key_lengths(&key_lengths)
        }
        4 => case.with_key_lengths(&key_lengths),
        5 => patchwork(case, DType::Bool, random),
        6 => patchwork(case, DType::Bf16, random),
        _ => {
            patchwork(case.change(|it| it.causal(corner)), pick(random, &[DType::Bool, DType::Bf16]), random)
        }
    };
    for operand in [Operand::Q, Operand::K, Operand::V, Operand::Out] {
        case = case.stored(&[operand], storage(random, operand != Operand::Out));
    }
    case.sm_count = pick(random, &[1, 2, 3, 5, 24]);
    case
}

/// A mask of rectangles, each visible, hidden, speckled or biased.
fn patchwork(case: Case, dtype: DType, random: &mut Rng) -> Case {
    let (height, width, seed) = (length(random, 200) as u32, length(random, 200) as u32, random.u64(..));
    let (visible, hidden) = if dtype == DType::Bool { (1.0, 0.0) } else { (0.0, f32::NEG_INFINITY) };
    let element = move |[batch, head, query, key]: [u32; 4], normal: f32| {
        let patch = [batch, head, query / height, key / width]
            .into_iter()
            .fold(seed, |seed, index| Rng::with_seed(seed ^ u64::from(index)).u64(..));
        match patch % 6 {
            0 | 1 => hidden,
            2 if normal < 0.0 => hidden,
            3 if dtype != DType::Bool => normal,
            _ => visible,
        }
    };
    let broadcast = [0, 1, 2, 3].map(|axis| axis < 3 && random.u8(..3) == 0);
    let storage = Storage { broadcast, ..Storage::padded([0, 0, 0, random.u32(..3)]) };
    case.change(|it| it.mask(dtype)).filled(Operand::Mask, element).stored(&[Operand::Mask], storage)
}
