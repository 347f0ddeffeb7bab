//! Calls on a cache. What no query may see holds NaN, and table entries that no sequence needs are -1.

use super::{Case, RAGGED, spiked};
use crate::{
    problem::{
        Causal::{BottomRight, TopLeft},
        DType::{self, Bf16, F8E4M3, F8E5M2, F16, F32},
        Operand::{
            K, KeyLengths, KeyStarts, NewK, NewOffsets, NewV, Out, PageTable, Q, QueryLengths, QueryOffsets,
            RotaryPositions, Sinks, V,
        },
        Options,
    },
    verify::case::Storage,
};

/// Queries and keys: a chunk of two spans, steps on a long cache and on none, no queries, and speculation.
const MIXED: &[[i32; 2]] = &[[135, 200], [1, 700], [1, 0], [0, 30], [5, 17], [1, 1], [0, 0]];
/// The first is split, and the last ends with a page.
const STEPS: &[[i32; 2]] = &[[1, 1300], [2, 37], [1, 0], [1, 96]];
const FEW: &[[i32; 2]] = &[[2, 37], [1, 20], [3, 48]];

fn with(name: &str, page_keys: usize, lengths: &[[i32; 2]]) -> Case {
    let mut case = RAGGED.case(name).change(|it| it.causal(BottomRight)).on_cache(page_keys, lengths);
    case.sm_count = 5;
    case
}

/// One batch entry for each sequence.
fn rectangular(case: Case, queries: usize) -> Case {
    case.set(|it| (it.shape[0], it.shape[2], it.sequences) = (it.sequences.unwrap_or(1), queries, None))
}

fn with_heads(case: Case, heads: usize, heads_kv: usize) -> Case {
    case.set(|it| it.shape[1] = heads).change(|it| it.heads_kv(heads_kv))
}

pub fn cases() -> Vec<Case> {
    let (mixed, steps) = (|name| with(name, 16, MIXED), |name| with(name, 16, STEPS));
    let split_prompt = |name| {
        let mut case = with_heads(with(name, 16, &[[140, 1100], [1, 9]]), 1, 1);
        case.sm_count = 6;
        case
    };
    let many: Vec<_> = (0..600).map(|index| [i32::from(index % 29 == 0), index % 7]).collect();
    let fp8 = |case: Case| case.change(|it| it.allow_lowp_kv(F8E4M3, 0.7, 1.9).k_scales().v_scales());
    let mut cases: Vec<_> = [1, 5, 96, 256].map(|keys| with(&format!("pages_of_{keys}"), keys, MIXED)).into();
    cases.extend([
        mixed("mixed").prepared_too(),
        steps("steps").prepared_too(),
        with("steps_on_pages_of_1", 1, STEPS),
        with("contiguous", 0, MIXED),
        rectangular(steps("rectangular"), 3).prepared_too(),
        rectangular(with("whole_cache", 0, FEW), 2).set(|it| it.key_lengths = false),
        spiked(with("spiked", 0, STEPS)),
        split_prompt("split_prompt").prepared_too(),
        // From the top left, the queries see only the first of their splits.
        split_prompt("splits_that_see_nothing").change(|it| it.causal(TopLeft)),
        // Three splits of each head would be one job more than a wave.
        with("whole_waves", 16, &[[40, 1000]]),
        with("split_that_some_cannot_see", 16, &[[9, 513]]),
        with_heads(mixed("group_of_7"), 7, 1),
        with_heads(with("group_of_71", 16, &[[2, 600], [1, 20]]), 71, 1),
        mixed("other_heads_of_v").change(|it| it.heads_k_and_v(1, 2)),
        with("more_than_a_thread_block_lists", 16, &many),
        with("no_sequences", 16, &[]).set(|it| it.shape[2] = 9),
        steps("bound_far_too_large").change(|it| it.len_k(60_000)).set(|it| it.max_len_q = None),
        with("shared_pages", 16, FEW).with_integers(PageTable, &[3, 0, 7, -1, -1, -1]),
        mixed("heads_outside_rows").stored(&[Q, K, V, Out], Storage::CONTIGUOUS),
        mixed("heads_outside_pages").stored(&[K, V], Storage::ordered([1, 0, 2, 3])),
        steps("padded_pages").stored(&[K, V, PageTable], Storage::padded([0, 1, 3, 8])),
        steps("every_other_element")
            .stored(&[Q, K, V, PageTable], Storage { step: 2, ..Storage::CONTIGUOUS }),
        mixed("gaps")
            .with_integers(QueryOffsets, &[5, 100, 101, 102, 102, 107, 108, 120])
            .with_integers(QueryLengths, &[70, 999, 0])
            .change(|it| it.query_lengths())
            .prepared_too(),
        mixed("starts").change(|it| it.key_starts()).with_integers(KeyStarts, &[7, 333, 0, 30, 16, 1, 0]),
        with("starts_in_contiguous", 0, FEW)
            .change(|it| it.key_starts())
            .with_integers(KeyStarts, &[7, 20, 0]),
        mixed("window").change(|it| it.window(50, 0)),
        with("window_on_pages_of_1", 1, MIXED).change(|it| it.window(50, 0)),
        steps("sinks_and_max_scores")
            .change(|it| it.sinks().max_scores())
            .filled(Sinks, |_, normal| 6.0 + normal),
        fp8(steps("fp8")),
        steps("d512").set(|it| it.shape[3] = 512),
        steps("d256").set(|it| it.shape[3] = 256),
        mixed("d128_").set(|it| it.shape[3] = 128),
    ]);
    cases
}

/// Rectangular calls whose splits follow their key lengths.
pub fn balanced() -> Vec<Case> {
    let case = |name, lengths: &[i32]| {
        let sized = |it: &mut Options| (it.shape[0], it.shape[2], it.len_k) = (lengths.len(), 2, Some(2400));
        let mut case =
            RAGGED.case(name).set(sized).with_key_lengths(lengths).change(|it| it.causal(BottomRight));
        case.sm_count = 24;
        case
    };
    let many: Vec<_> = (0..70).map(|index| if index % 33 == 2 { 900 + index } else { index % 9 }).collect();
    let thousands: Vec<_> = (0..1030).map(|index| if index == 700 { 2300 } else { index % 3 }).collect();
    vec![
        case("one_long", &[30, 2300, 0, 1]),
        case("clamped", &[-5, 9999, 7, 100]),
        case("none", &[0, 0, 0]),
        case("more_than_a_warp_reads", &many),
        with_heads(case("more_than_every_warp_reads", &thousands), 1, 1)
            .stored(&[K, V], Storage::broadcast(&[0])),
    ]
}

pub fn latent() -> Vec<Case> {
    let case = |name: &str, heads, page_keys, lengths: &[[i32; 2]]| {
        with_heads(with(name, page_keys, lengths), heads, 1).change(|it| it.head_dim_v(512).latent())
    };
    let short = &[[1, 150], [2, 70], [1, 0]];
    let mut cases: Vec<_> =
        [8, 20, 40, 128].map(|heads| case(&format!("{heads}_heads"), heads, 64, short)).into();
    cases.extend([
        case("split", 16, 64, &[[2, 520], [1, 9]]).prepared_too(),
        case("pages_of_1", 16, 1, short),
        case("prompt", 2, 16, &[[70, 90], [1, 9]]),
        spiked(case("spiked", 4, 0, &[[1, 450]])),
        case("fp8", 16, 16, short).change(|it| it.allow_lowp_kv(F8E4M3, 0.7, 0.7)),
        case("narrow", 16, 16, short).set(|it| (it.shape[3], it.head_dim_v) = (24, Some(128))),
        case("d512_", 4, 16, FEW).change(|it| it.append(3).rotary(Bf16, 60, 64)),
    ]);
    cases
}

pub fn appending() -> Vec<Case> {
    let case = |name| with(name, 16, FEW).change(|it| it.append(3));
    let turned = |name, dtype, dims| case(name).change(|it| it.rotary(dtype, 60, dims));
    let quantised = |name, dtype: DType| {
        // From subnormal to saturated.
        let spread = |[.., column]: [u32; 4], normal: f32| normal * (column as f32 * 0.6 - 20.0).exp2();
        case(name).change(|it| it.allow_lowp_kv(dtype, 0.7, 1.9).k_scales().v_scales()).filled(NewV, spread)
    };
    vec![
        rectangular(case("plain"), 3).prepared_too(),
        with("contiguous", 0, FEW).change(|it| it.append(1)),
        with("onto_nothing", 16, &[[35, 0], [35, 0]]).change(|it| it.append(35)),
        with("up_to_the_capacity", 16, FEW).change(|it| it.append(40)),
        with("packed", 5, FEW).change(|it| it.append_packed(30)).with_integers(NewOffsets, &[2, 20, 20, 27]),
        case("negative_lengths").with_integers(KeyLengths, &[-1, 20, i32::MIN]),
        case("strided").stored(&[NewK, NewV, K], Storage { step: 2, ..Storage::CONTIGUOUS }),
        turned("rotary", Bf16, 64),
        turned("rotary_in_part", F32, 20).change(|it| it.rotary_interleaved()),
        turned("rotary_with_no_rule", Bf16, 32).set(|it| it.causal = None),
        turned("rotary_from_positions", Bf16, 64)
            .change(|it| it.rotary_positions())
            .with_integers(RotaryPositions, &[0, 57, 9]),
        turned("rotary_past_its_tables", Bf16, 64)
            .change(|it| it.rotary_positions())
            .with_integers(RotaryPositions, &[0, 60, -9]),
        turned("fp16", F16, 64).set(|it| it.dtype = F16),
        turned("fp32", F32, 64).set(|it| it.dtype = F32),
        quantised("e4m3", F8E4M3).change(|it| it.rotary(Bf16, 60, 64)),
        quantised("e5m2", F8E5M2),
    ]
}

/// Every result must be NaN, or with a bad page those of its sequence.
pub fn malformed() -> Vec<Case> {
    let case = |name| with(name, 16, FEW);
    let bad_pages = |name, page_keys: usize| {
        let case = with(name, page_keys, FEW).change(|it| it.len_k(48));
        let good = 0..(48 / page_keys) as i32;
        let rows = [i32::MAX, 0, -1].map(|first| [first].into_iter().chain(good.clone().skip(1)));
        case.with_integers(PageTable, &rows.into_iter().flatten().collect::<Vec<_>>())
    };
    vec![
        case("falling").with_integers(QueryOffsets, &[0, 3, 2, 6]),
        case("extreme").with_integers(QueryOffsets, &[i32::MAX, i32::MIN, 7, i32::MAX]).prepared_too(),
        with("overlapping", 16, &[[140, 9]; 4]).with_integers(QueryOffsets, &[0, 560, 0, 560, 0]),
        case("past_the_table").with_integers(KeyLengths, &[37, 89, 48]),
        case("extreme_lengths")
            .with_integers(KeyLengths, &[i32::MAX, i32::MIN, -1])
            .change(|it| it.append(3)),
        rectangular(case("appending_past_the_table"), 2).change(|it| it.append(41).max_scores()),
        case("new_offsets").change(|it| it.append_packed(9)).with_integers(NewOffsets, &[0, 12, 3, 9]),
        case("start_past_the_length").change(|it| it.key_starts()).with_integers(KeyStarts, &[0, 21, 0]),
        case("above_the_maximum").change(|it| it.max_lengths(2, 48)),
        bad_pages("pages", 16),
        bad_pages("pages_of_1", 1),
        with_heads(bad_pages("latent_pages", 16), 4, 1).change(|it| it.head_dim_v(512).latent()),
        with("page_in_a_split", 256, &[[1, 1000]]).with_integers(PageTable, &[0, 1, 77, 2, 3]),
    ]
}
