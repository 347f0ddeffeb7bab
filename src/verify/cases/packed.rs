//! Packed batches. Rows that no sequence has hold NaN.

use super::{Case, Sizes, spiked};
use crate::problem::{
    Causal::{BottomRight, TopLeft},
    Operand::{AlibiSlopes, K, KeyOffsets, OutGrad, Q, QueryLengths, QueryOffsets, Sinks, V},
};
use crate::verify::case::Storage;

/// Queries and keys: longer than a tile, none of either or both, one token, and ends just around a fragment's.
const MIXED: &[[i32; 2]] = &[[120, 277], [0, 0], [1, 1], [0, 30], [17, 0], [15, 16], [33, 130], [0, 0]];
/// Self-attention. The second is for NaN.
const SQUARE: &[[i32; 2]] = &[[37, 37], [20, 20], [100, 100], [3, 3]];

fn with(shape: Sizes, name: &str, lengths: &[[i32; 2]]) -> Case {
    shape.case(name).with_sequences(lengths)
}

pub fn cases(shape: Sizes) -> Vec<Case> {
    let mixed = |name| with(shape, name, MIXED);
    let causal = |case: Case| case.change(|it| it.causal(BottomRight));
    let in_second =
        |[_, _, row, _]: [u32; 4], normal| if (37..57).contains(&row) { f32::NAN } else { normal };
    let poisoned = |name| {
        [Q, K, V, OutGrad].into_iter().fold(with(shape, name, SQUARE), |it, one| it.filled(one, in_second))
    };
    let many: Vec<_> =
        (0..1100).map(|index| [i32::from(index % 7 == 0), i32::from(index % 21 < 3)]).collect();
    let cut = |name| {
        causal(mixed(name)).with_key_lengths(&[200, 0, 9, -4]).with_integers(QueryLengths, &[70, 999, 0])
    };
    vec![
        mixed("mixed"),
        causal(mixed("causal")),
        causal(mixed("maximum_far_too_large")).change(|it| it.max_lengths(128, 400)),
        spiked(mixed("spiked")),
        poisoned("beside_nan"),
        causal(poisoned("causal_beside_nan")),
        with(shape, "more_than_a_thread_block_orders", &many),
        with(shape, "all_empty", &[[0, 0]; 3]).set(|it| (it.shape[2], it.len_k) = (9, Some(20))),
        with(shape, "no_sequences", &[]).set(|it| (it.shape[2], it.len_k) = (9, Some(20))),
        with(shape, "no_keys_at_all", &[[5, 0], [70, 0]]),
        with(shape, "no_queries_at_all", &[[0, 5], [0, 70]]),
        mixed("rows_before_and_after")
            .with_integers(QueryOffsets, &[5, 9, 9, 9, 9, 9, 9, 9, 110])
            .with_integers(KeyOffsets, &[100, 130, 130, 130, 130, 130, 130, 130, 377]),
        cut("used_lengths").change(|it| it.query_lengths()),
        cut("used_lengths_and_sinks")
            .change(|it| it.query_lengths().sinks())
            .filled(Sinks, |_, normal| 3.0 + normal)
            .with_lse_grad(),
        mixed("window_and_chunks").change(|it| it.window(40, 3).chunk(100).diagonal(BottomRight)),
        with(shape, "window", SQUARE).change(|it| it.window(20, 0).causal(TopLeft)),
        causal(mixed("slopes_for_each_sequence"))
            .change(|it| it.alibi())
            .stored(&[AlibiSlopes], Storage::CONTIGUOUS),
        mixed("dropout").change(|it| it.dropout(0.3)),
        mixed("heads_outermost").stored(&[Q, K, V, OutGrad], Storage::CONTIGUOUS),
    ]
}

/// Every result must be NaN.
pub fn malformed(shape: Sizes) -> Vec<Case> {
    let case = |name| with(shape, name, SQUARE);
    vec![
        case("falling").with_integers(QueryOffsets, &[0, 90, 57, 157, 160]),
        case("past_the_end").with_integers(KeyOffsets, &[0, 37, 57, 157, 161]),
        case("negative").with_integers(KeyOffsets, &[-1, 37, 57, 157, 160]),
        case("extreme").with_integers(QueryOffsets, &[i32::MAX, i32::MIN, 7, i32::MAX, i32::MIN]),
        case("above_the_maximum").change(|it| it.max_lengths(100, 99)),
        case("with_results_for_each_head").change(|it| it.max_lengths(99, 100).sinks().max_scores()),
    ]
}

/// So few tiles for so many SMs that backward splits those of the long sequence, and only those.
pub fn split(shape: Sizes) -> Vec<Case> {
    let case = |name, lengths: &[[i32; 2]]| {
        let mut case = with(shape, name, lengths).set(|it| it.shape[1] = 4).change(|it| it.heads_kv(1));
        case.sm_count = 8;
        case
    };
    vec![
        case("keys", &[[20, 20], [600, 140], [5, 3]]),
        case("queries", &[[5, 3], [20, 2300]]).change(|it| it.deterministic()),
    ]
}
