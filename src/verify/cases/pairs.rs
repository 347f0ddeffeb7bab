//! Features in pairs: few cases, in which every two values of [`AXES`] meet that any family serves together.
//!
//! The family, and with it the direction, is one more axis. So the cases grow with the product of the two
//! longest axes, and a new feature adds next to none.

use foldhash::HashSet;

use super::{BACKWARD, Case, DECODING, Sizes, functions, layout::ALL, masks, nested::nested};
use crate::{
    arch::Arch,
    kernels::{self, Config},
    problem::{
        Causal::{BottomRight, TopLeft},
        DType::{Bool, F8E4M3, F16, F32},
        Operand::{Mask, Sinks},
        Weights::{Averaged, PerHead},
    },
    verify::{case::Storage, tensor::lowest},
};

/// Each axis may also be left as it is in [`base`]. Values apply from the top down, so sizes come first and
/// strides last. What the builder or a family refuses is left out.
const AXES: &[&[Value]] = &[
    &[both("fp16", |it| it.set(|it| it.dtype = F16)), both("fp32", |it| it.set(|it| it.dtype = F32))],
    &[
        both("d128", |it| it.set(|it| it.shape[3] = 128)),
        backward("d192_128", |it| it.set(|it| (it.shape[3], it.head_dim_v) = (192, Some(128)))),
        both("d40_72", |it| it.set(|it| (it.shape[3], it.head_dim_v) = (40, Some(72)))),
    ],
    &[both("3_on_901", |it| sized(it, DECODING)), both("141_on_70", |it| sized(it, FEW_KEYS))],
    &[both("packed", packed), forward("paged", paged), forward("latent", latent)],
    &[
        both("grouped", |it| it.change(|it| it.heads_kv(1))),
        both("k_grouped", |it| it.change(|it| it.heads_k_and_v(1, 2))),
    ],
    &[
        forward("e4m3", |it| it.change(|it| it.allow_lowp_kv(F8E4M3, 0.7, 1.9))),
        forward("scales", |it| it.change(|it| it.allow_lowp_kv(F8E4M3, 0.7, 1.9).k_scales().v_scales())),
    ],
    &[
        both("top_left", |it| it.change(|it| it.causal(TopLeft))),
        both("bottom_right", |it| it.change(|it| it.causal(BottomRight))),
        both("diagonal", |it| it.change(|it| it.diagonal(BottomRight))),
    ],
    &[
        both("window", |it| it.change(|it| it.window(70, 9))),
        both("open_after", |it| it.change(|it| it.window(70, usize::MAX))),
    ],
    &[both("chunks", |it| it.change(|it| it.chunk(100)))],
    &[both("key_lengths", with_key_lengths)],
    &[
        both("bool", |it| it.change(|it| it.mask(Bool))),
        both("bias", biased),
        both("padded", left_padded),
        backward("trained", |it| masks::trained(biased(it), &[0])),
    ],
    &[both("functions", functions::with_both)],
    &[both("softcap", |it| it.change(|it| it.softcap(2.0)))],
    &[both("alibi", |it| it.change(|it| it.alibi()))],
    &[both("sinks", |it| it.change(|it| it.sinks()).filled(Sinks, |_, normal| 4.0 + normal))],
    &[both("dropout", |it| it.change(|it| it.dropout(0.5)))],
    &[
        both("per_head", |it| it.change(|it| it.weights(PerHead))),
        both("averaged", |it| it.change(|it| it.weights(Averaged))),
    ],
    &[forward("max_scores", |it| it.change(|it| it.max_scores()))],
    &[backward("lse", Case::with_lse_grad)],
    &[backward("deterministic", |it| it.change(|it| it.deterministic()))],
    &[
        both("interleaved", |it| it.stored(ALL, Storage::ordered([0, 2, 1, 3]))),
        both("off_by_1", |it| it.stored(ALL, Storage { offset: 1, ..Storage::CONTIGUOUS })),
        both("nested", |it| {
            nested(it.set(|it| it.shape[0] = 4), &[ALL, &[Mask]].concat(), &[[2, 1], [2, 2]])
        }),
    ],
];

const FEW_KEYS: Sizes = Sizes { len_q: 141, len_k: 70, ..BACKWARD };

fn base(is_backward: bool) -> Case {
    Sizes { is_backward, ..BACKWARD }.case("").change(|it| it.heads_kv(2))
}

fn sized(case: Case, shape: Sizes) -> Case {
    let mut case =
        case.set(|it| (it.shape[2], it.len_k) = (shape.len_q as usize, Some(shape.len_k as usize)));
    case.sm_count = shape.sm_count;
    case
}

/// Its rows, cut unevenly, with a few that no sequence has.
fn packed(case: Case) -> Case {
    let Ok(problem) = case.problem() else { return case };
    let (queries, keys) = (problem.len_q() as i32, problem.len_k() as i32);
    let lengths = [[queries * 3 / 4, keys * 3 / 4], [0, 1], [1, keys / 8], [queries / 8, 0]];
    case.with_sequences(&lengths).set(|it| (it.shape[2], it.len_k) = (queries as usize, Some(keys as usize)))
}

fn paged(case: Case) -> Case {
    let Ok(problem) = case.problem() else { return case };
    let (queries, keys) = (problem.len_q() as i32, problem.len_k() as i32);
    case.on_cache(16, &[[queries - 1, keys], [1, 70], [0, 1]])
}

/// One past a cache's room would make every result NaN.
fn with_key_lengths(case: Case) -> Case {
    let is_on_cache = case.problem().is_ok_and(|it| it.is_on_cache());
    case.with_key_lengths(&[if is_on_cache { 100 } else { 200 }, 37])
}

fn latent(case: Case) -> Case {
    paged(case).change(|it| it.head_dim_v(128).latent())
}

fn biased(case: Case) -> Case {
    case.set(|it| it.mask = Some(it.dtype))
}

/// In the second batch entry, a rule leaves some rows nothing but fills.
fn left_padded(case: Case) -> Case {
    let case = case.change(|it| it.mask(F32));
    masks::marked(case, lowest(F32), |[batch, .., key]| key >= 30 * batch)
        .stored(&[Mask], Storage::broadcast(&[1, 2]))
}

struct Value {
    name: &'static str,
    apply: fn(Case) -> Case,
    /// Whether it is for backward calls, if it means something in only one direction.
    is_backward: Option<bool>,
}

const fn both(name: &'static str, apply: fn(Case) -> Case) -> Value {
    Value { name, apply, is_backward: None }
}

const fn forward(name: &'static str, apply: fn(Case) -> Case) -> Value {
    Value { name, apply, is_backward: Some(false) }
}

const fn backward(name: &'static str, apply: fn(Case) -> Case) -> Value {
    Value { name, apply, is_backward: Some(true) }
}

/// An index into the families, then for each axis 0 or one more than an index into its values.
#[derive(Clone)]
struct Row(Vec<usize>);

/// Two places of a row, and what they hold.
type Pair = [(usize, usize); 2];

/// How many things each place of a row can hold.
fn widths() -> Vec<usize> {
    [kernels::families().len()].into_iter().chain(AXES.iter().map(|axis| axis.len() + 1)).collect()
}

impl Row {
    fn with(&self, place: usize, choice: usize) -> Self {
        let mut row = self.clone();
        row.0[place] = choice;
        row
    }

    fn pairs(&self) -> impl Iterator<Item = Pair> {
        let at = |place| (place, self.0[place]);
        (0..self.0.len()).flat_map(move |second| (0..second).map(move |first| [at(first), at(second)]))
    }

    fn values(&self) -> impl Iterator<Item = &'static Value> {
        AXES.iter().zip(&self.0[1..]).filter_map(|(axis, choice)| axis.get(choice.checked_sub(1)?))
    }

    /// If the family serves it.
    fn case(&self, arch: Arch) -> Option<Case> {
        let family = kernels::families()[self.0[0]];
        let is_backward = family.is_backward();
        let case = self.values().try_fold(base(is_backward), |case, value| {
            (value.is_backward != Some(!is_backward)).then(|| (value.apply)(case))
        })?;
        family.supports(&case.problem().ok()?, &case.target(arch)).ok().map(|()| case)
    }
}

/// Starts each row from a pair that is still missing, and changes it for as long as that brings in more.
fn rows(arch: Arch) -> Vec<Row> {
    let widths = widths();
    let choices: Vec<_> =
        (0..widths.len()).flat_map(|place| (0..widths[place]).map(move |it| (place, it))).collect();
    let with_later =
        |first: (usize, usize)| choices.iter().filter(move |it| it.0 > first.0).map(move |&it| [first, it]);
    let (mut rows, mut covered) = (Vec::new(), HashSet::<Pair>::default());
    for pair in choices.iter().copied().flat_map(with_later) {
        if covered.contains(&pair) {
            continue;
        }
        let plainest = |family| {
            let row = Row(vec![0; widths.len()]).with(0, family);
            pair.iter().fold(row, |row, &(place, choice)| row.with(place, choice))
        };
        let news = |row: &Row| row.pairs().filter(|it| !covered.contains(it)).count();
        let grown = |mut row: Row| loop {
            let free = choices.iter().filter(|(place, _)| pair.iter().all(|it| it.0 != *place));
            let least = news(&row);
            let mut better: Vec<_> =
                free.map(|&(place, choice)| row.with(place, choice)).map(|it| (news(&it), it)).collect();
            better.retain(|(count, _)| *count > least);
            better.sort_by_key(|(count, _)| *count);
            match better.into_iter().rfind(|(_, it)| it.case(arch).is_some()) {
                Some((_, next)) => row = next,
                None => return row,
            }
        };
        let starts = seeds(pair, plainest, &choices, arch);
        let Some(row) = starts.into_iter().map(grown).max_by_key(news) else { continue };
        covered.extend(row.pairs());
        rows.push(row);
    }
    rows
}

/// The plainest served rows that have `pair`. It may take a third value, as `decode` needs few queries.
fn seeds(pair: Pair, plainest: impl Fn(usize) -> Row, choices: &[(usize, usize)], arch: Arch) -> Vec<Row> {
    let families = (0..kernels::families().len()).filter(|&family| pair[0].0 != 0 || pair[0].1 == family);
    let served = |row: Row| {
        let free = choices.iter().filter(|(place, _)| *place != 0 && pair.iter().all(|it| it.0 != *place));
        free.map(|&(place, choice)| row.with(place, choice)).find(|it| it.case(arch).is_some())
    };
    families.map(plainest).filter_map(served).collect()
}

/// Each under its family's default config.
pub fn pairs(arch: Arch) -> Vec<(Case, Config)> {
    let check = |row: Row| {
        let (family, case) = (kernels::families()[row.0[0]], row.case(arch)?);
        let config = family.default_config(&case.problem().ok()?, &case.target(arch));
        let names: Vec<_> = row.values().map(|value| value.name).collect();
        Some((case.named(format!("pairs::{}", names.join("+"))), config))
    };
    rows(arch).into_iter().filter_map(check).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pair_of_a_served_call_is_in_some_case() {
        let covered: HashSet<_> = rows(Arch::SM_90).iter().flat_map(Row::pairs).collect();
        let (mut random, mut drawn) = (fastrand::Rng::with_seed(0), HashSet::default());
        for _ in 0..20_000 {
            let mut row = Row(widths().into_iter().map(|width| random.usize(..width)).collect());
            // Some features, such as caches, rule out so many others that a row with all axes set is never served.
            let share_left_out = random.f32();
            row.0[1..].iter_mut().filter(|_| random.f32() < share_left_out).for_each(|it| *it = 0);
            if row.case(Arch::SM_90).is_some() {
                let names: Vec<_> = row.values().map(|value| value.name).collect();
                assert!(row.pairs().all(|pair| covered.contains(&pair)), "family {}: {names:?}", row.0[0]);
                drawn.extend(names);
            }
        }
        for value in AXES.iter().copied().flatten() {
            assert!(drawn.contains(value.name), "no family serves `{}`", value.name);
        }
    }
}
