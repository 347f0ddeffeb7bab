//! What a call has one of for each head.

use super::{Case, Sizes, masks::trained, spiked};
use crate::problem::{
    Causal::BottomRight,
    DType::{F8E4M3, F32},
    Operand::{AlibiSlopes, K, KScales, Q, Sinks, VScales},
};
use crate::verify::case::Storage;

pub fn sinks(shape: Sizes) -> Vec<Case> {
    let with = |case: Case, sink: fn(u32, f32) -> f32| {
        case.change(|it| it.sinks()).filled(Sinks, move |[_, head, ..], normal| sink(head, normal))
    };
    // About as heavy as all of a row's keys.
    let usual = |case| with(case, |_, normal| 6.0 + normal);
    let mut cases = vec![
        usual(shape.case("usual")),
        usual(shape.case("neither_scaled_nor_capped").change(|it| it.softcap(2.0).scale(0.3))),
        spiked(usual(shape.case("under_spikes"))),
        with(shape.case("far_above_and_below"), |head, _| [60.0, -60.0][head as usize % 2]),
        with(shape.case("too_large_to_fold"), |head, _| [3e4, -3e38][head as usize % 2]),
        usual(shape.case("without_keys").change(|it| it.len_k(0))),
    ];
    let empty_rows = |name| shape.case(name).change(|it| it.causal(BottomRight)).with_key_lengths(&[70, 0]);
    cases.push(usual(empty_rows("on_empty_rows")));
    cases.push(with(empty_rows("of_minus_infinity"), |head, _| [f32::NEG_INFINITY, 1.0][head as usize % 2]));
    if shape.is_backward {
        cases.push(usual(empty_rows("with_lse_grad")).with_lse_grad());
        cases.push(usual(trained(shape.case("with_a_bias_for_each_row").change(|it| it.mask(F32)), &[3])));
        cases.push(usual(shape.case("without_queries").set(|it| it.shape[2] = 0)));
    }
    cases
}

pub fn alibi(shape: Sizes) -> Vec<Case> {
    let case = |name| shape.case(name).change(|it| it.alibi());
    let keys = shape.len_k as i32;
    vec![
        case("for_each_head"),
        case("for_each_batch_entry").stored(&[AlibiSlopes], Storage::padded([0, 3, 0, 0])),
        case("of_0_and_below").filled(AlibiSlopes, |[_, head, ..], _| [0.0, -0.2][head as usize % 2]),
        case("on_a_cache").change(|it| it.causal(BottomRight)).with_key_lengths(&[keys - 7, 37]),
    ]
}

pub fn max_scores(shape: Sizes) -> Vec<Case> {
    let case = |name| shape.case(name).change(|it| it.max_scores());
    let first_column =
        |value: f32| move |[.., column]: [u32; 4], normal| if column == 0 { value } else { normal };
    vec![
        case("usual"),
        spiked(case("under_spikes")),
        // Padding rows and keys score 0.
        case("all_below_zero").filled(Q, first_column(-16.0)).filled(K, first_column(16.0)),
        case("of_an_empty_entry").change(|it| it.causal(BottomRight)).with_key_lengths(&[70, 0]),
        case("without_keys").change(|it| it.len_k(0)),
        case("without_queries").set(|it| it.shape[2] = 0),
    ]
}

/// Their usual elements are normal, so half of them are negative.
pub fn scales(shape: Sizes) -> Vec<Case> {
    let case = |name| shape.case(name).change(|it| it.allow_lowp_kv(F8E4M3, 0.7, 1.9));
    let both = |name| case(name).change(|it| it.k_scales().v_scales());
    vec![
        both("for_each_entry_and_head"),
        both("broadcast")
            .stored(&[KScales], Storage::broadcast(&[0, 1]))
            .stored(&[VScales], Storage::broadcast(&[1])),
        both("of_zero").filled(KScales, |_, _| 0.0),
        both("of_other_heads_in_v").change(|it| it.heads_k_and_v(1, 2)),
        case("of_keys_alone").change(|it| it.k_scales()),
    ]
}
