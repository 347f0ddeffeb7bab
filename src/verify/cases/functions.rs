//! Score functions, mask functions and block masks.

use super::{BACKWARD, Case, DECODING, RAGGED, Sizes};
use crate::{
    function::Expr,
    problem::{
        Causal, DType,
        Operand::{self, FullBlocks, FullCounts, PartialBlocks, PartialCounts, Table0},
    },
    verify::{case::Storage, random_functions as random},
};

const RELATIVE: &str = "score + table0[head, clamp(key - query, -20, 20) + 20]";

fn parsed(text: &str) -> Expr {
    text.parse().expect("it is well formed")
}

fn scored(case: Case, text: &str) -> Case {
    case.change(|it| it.score(parsed(text)))
}

fn kept(case: Case, text: &str) -> Case {
    case.change(|it| it.keep(parsed(text)))
}

/// It has a slope, reads every position, and in the last head indexes past its table.
fn bent(case: Case) -> Case {
    scored(case, "3 * tanh(score / 3) + table0[head + 1, (key - query + batch + keys - queries) % 7]")
        .change(|it| it.table(DType::F32, &[2, 7]))
}

pub fn with_both(case: Case) -> Case {
    kept(bent(case), "(query + key + head) % 5 != 0 and key // 64 != 1")
}

/// Of every three blocks in a row, one is partial, one full and one absent. The lists fall, and end in nonsense.
fn in_blocks(case: Case, [queries, keys]: [usize; 2], broadcast: &'static [usize]) -> Case {
    let case = case.change(|it| it.block_mask(queries, keys));
    let Ok(problem) = case.problem() else { return case };
    let columns = problem.len_k().div_ceil(keys as u32);
    let listed = move |state, [batch, head, row, _]: [u32; 4]| {
        (0..columns).rev().filter(move |column| (column + row + head + 2 * batch) % 3 == state)
    };
    let lists = [(0, PartialCounts, PartialBlocks), (1, FullCounts, FullBlocks)];
    let case = lists.into_iter().fold(case, |case, (state, counts, blocks)| {
        case.filled(counts, move |at, _| listed(state, at).count() as f32)
            .filled(blocks, move |at, normal| {
                listed(state, at).nth(at[3] as usize).map_or(9.0 * normal, |it| it as f32)
            })
    });
    case.stored(&Operand::BLOCK_LISTS, Storage::broadcast(broadcast))
}

fn given(sizes: Sizes) -> Vec<Case> {
    let case = |name| sizes.case(name);
    let (heads, len_q, len_k) = (sizes.heads as usize, sizes.len_q as usize, sizes.len_k as usize);
    let stripes = |name| kept(case(name), "(query + key + head) % number0 != 0").change(|it| it.number(5));
    let mut cases = vec![
        scored(case("relative"), RELATIVE)
            .change(|it| it.table(DType::Bf16, &[heads, 41]))
            .stored(&[Table0], Storage::ordered([0, 1, 3, 2])),
        // Past the last query or key, one part is infinite and the other NaN.
        scored(
            case("overflowing_on_padding"),
            "score * (1 + 1 / (queries - query)) + log(keys - key) + table0[query] * table1[key]",
        )
        .change(|it| it.table(DType::F32, &[len_q]).table(DType::F16, &[len_k])),
        // Likewise where the rule hides the key.
        scored(case("undefined_where_hidden"), "score * sqrt((query - key + keys - queries + 1) / 200)")
            .change(|it| it.causal(Causal::BottomRight)),
        scored(case("hiding_by_score"), "where(query % 3 == 1 or key < 140, -inf, 2 * score)"),
        kept(case("documents"), "table0[batch, query + keys - queries] == table0[batch, key] and query != 1")
            .change(|it| it.table(DType::I64, &[2, len_k]))
            .filled(Table0, |[.., batch, token], _| (token / (150 + 40 * batch)) as f32),
        stripes("stripes"),
        in_blocks(stripes("blocks"), [128, 128], &[]),
        in_blocks(stripes("blocks_of_all_heads"), [64, 64], &[0, 1]),
        in_blocks(stripes("blocks_of_100_by_24"), [100, 24], &[0]),
    ];
    if sizes.is_backward {
        cases.extend([
            in_blocks(stripes("deterministic_blocks"), [128, 128], &[]).change(|it| it.deterministic()),
            scored(case("trained_relative"), RELATIVE)
                .change(|it| it.table(DType::F32, &[heads, 41]).table_grad(0).causal(Causal::TopLeft)),
            scored(case("trained_factors"), "score * table0[] + table1[query] * table1[key]").change(|it| {
                it.table(DType::F32, &[]).table(DType::Bf16, &[len_k]).table_grad(0).table_grad(1)
            }),
        ]);
    }
    cases
}

/// Both see each sequence's own positions and lengths.
fn ragged() -> Vec<Case> {
    let both = |case| kept(bent(case), "key <= query + keys - queries and (key + batch) % 4 != 0");
    let lengths = [[130, 170], [0, 5], [1, 1], [40, 90]];
    vec![
        both(RAGGED.case("packed").with_sequences(&lengths)),
        both(BACKWARD.case("packed").with_sequences(&lengths)),
        both(RAGGED.case("paged").on_cache(16, &lengths)),
        both(DECODING.case("paged").on_cache(16, &[[2, 700], [1, 33], [3, 3]])),
        both(RAGGED.case("key_lengths").with_key_lengths(&[300, 150])),
    ]
}

fn drawn(seed: u64) -> Case {
    let sizes = [Sizes { len_q: 70, len_k: 150, ..RAGGED }, DECODING, Sizes { len_q: 70, ..BACKWARD }];
    let (sizes, mut random) = (sizes[seed as usize % 3], fastrand::Rng::with_seed(seed));
    sizes.case(&format!("drawn_{seed}")).change(|it| {
        let call =
            random::with_captures(it).score(random::score(&mut random)).keep(random::keep(&mut random));
        if sizes.is_backward && seed.is_multiple_of(2) { call.table_grad(0) } else { call }
    })
}

pub fn cases() -> Vec<Case> {
    [RAGGED, DECODING, BACKWARD]
        .into_iter()
        .flat_map(given)
        .chain(ragged())
        .chain((0..12).map(drawn))
        .collect()
}
