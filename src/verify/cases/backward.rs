//! Gradients: those forward cases that are worth their kernels, and what only a backward call has.

use super::{
    BACKWARD, Case, Group, Sizes, dominance, heads, huge, layout,
    masks::{self, trained},
    random, scores, weights,
};
use crate::{
    problem::{
        Causal::{BottomRight, TopLeft},
        DType::{Bf16, Bool, F16, F32},
        Operand::{K, KGrad, Mask, MaskGrad, Out, OutGrad, Q, QGrad, V, VGrad},
        Problem, ProblemBuilder,
    },
    verify::{case::Storage, tensor::lowest},
};

/// With two heads of K and V.
const GROUPED: Sizes = Sizes { heads: 4, ..BACKWARD };

pub fn groups() -> Vec<Group> {
    vec![
        ("layout", without(layout::strides(GROUPED), &["pointers_off_by_2", "pointers_off_by_4"])),
        ("layout::gradients", gradient_layouts()),
        ("dims", layout::head_dims(BACKWARD)),
        ("sizes", turned(without(layout::sizes(), LONG))),
        ("sizes", sizes()),
        ("rules", masks::rules(BACKWARD)),
        ("masks", without(masks::tensors(BACKWARD), SPARED_MASKS)),
        ("masks::combined", without(masks::combinations(BACKWARD, BACKWARD), SPARED_COMBINATIONS)),
        ("mask_grad", mask_gradients()),
        ("prepared", turned(without(masks::prepared(2), &["bool_shared_by_queries"]))),
        ("scores", without(scores::extremes(BACKWARD), SPARED_SCORES)),
        ("dominance", dominance::leading_keys(BACKWARD)),
        ("dominance", dominance::sole_keys(BACKWARD)),
        ("isolation", dominance::isolated_rows(BACKWARD)),
        ("dtypes", scores::dtypes(BACKWARD)),
        ("dropout", weights::dropout(BACKWARD)),
        ("weights", weights::weights(BACKWARD)),
        ("sinks", heads::sinks(BACKWARD)),
        ("alibi", heads::alibi(BACKWARD)),
        ("lse", lse_gradients()),
        ("deterministic", deterministic()),
        ("random", random::backward_cases()),
        ("huge", huge::backward_cases()),
    ]
}

/// Too slow to simulate backward.
const LONG: &[&str] = &["33_queries_on_a_long_cache", "129_queries_on_a_long_cache"];

/// Each costs kernels of its own, and adds little to its neighbours.
const SPARED_MASKS: &[&str] =
    &["bool_transposed", "fp32_aligned_rows", "fp32_boolean_corner", "bool_with_negative_scale"];

const SPARED_COMBINATIONS: &[&str] = &["bool_on_e4m3", "fp32_even_keys", "long_static_cache"];

/// What a NaN query does to the keys that it cannot see is unspecified.
const SPARED_SCORES: &[&str] = &["nan_query_causal", "nan_query_masked", "softcap_causal"];

fn without(mut cases: Vec<Case>, names: &[&str]) -> Vec<Case> {
    for name in names {
        let count = cases.len();
        cases.retain(|case| case.name.split("::").next() != Some(name));
        debug_assert!(cases.len() < count, "no case is named {name}");
    }
    cases
}

/// The backward calls of forward cases.
fn turned(cases: Vec<Case>) -> Vec<Case> {
    let turn = |case: Case| {
        let name = format!("{}::{}", case.name, BACKWARD.name);
        case.named(name).change(ProblemBuilder::backward)
    };
    cases.into_iter().map(turn).collect()
}

fn gradient_layouts() -> Vec<Case> {
    let stored = |name, operands, storage| BACKWARD.case(name).stored(operands, storage);
    let results = &[QGrad, KGrad, VGrad];
    let (misaligned, transposed) =
        (Storage { offset: 1, ..Storage::CONTIGUOUS }, Storage::ordered([0, 1, 3, 2]));
    vec![
        stored("out_grad_in_another_order", &[OutGrad], Storage::ordered([2, 0, 1, 3])),
        stored("out_in_another_order", &[Out], Storage::ordered([0, 2, 1, 3])),
        stored("out_grad_padded", &[OutGrad], Storage::padded([0, 1, 5, 24])),
        stored("out_grad_off_by_1", &[OutGrad], misaligned),
        stored("out_grad_transposed", &[OutGrad], transposed),
        stored("out_grad_of_a_sum", &[OutGrad], Storage::broadcast(&[0, 1, 2, 3])),
        stored("out_grad_of_a_sum_over_queries", &[OutGrad], Storage::broadcast(&[2])),
        stored("results_in_another_order", results, Storage::ordered([2, 0, 1, 3])),
        stored("results_off_by_1", results, misaligned),
        stored("each_result_its_own", &[QGrad], Storage::padded([0, 0, 3, 8]))
            .stored(&[KGrad], Storage::padded([0, 1, 0, 16]))
            .stored(&[VGrad], Storage::ordered([2, 0, 1, 3])),
        stored("k_grad_transposed", &[KGrad], transposed),
    ]
}

fn sizes() -> Vec<Case> {
    let sized = |name: &str, q_shape, heads_kv, len_k| {
        let mut case = Case::new(name, Problem::builder(Bf16, q_shape).heads_kv(heads_kv).len_k(len_k));
        // So many more than tiles of keys that a kernel may split the queries.
        case.sm_count = 24;
        case
    };
    let causal = |case: Case| case.change(|it| it.causal(BottomRight));
    let biased = |case: Case, shape| case.change(|it| it.mask(Bf16).mask_grad(shape));
    let band = |[.., query, key]: [u32; 4]| query.wrapping_sub(key) < 8;
    let banded = |name, rate| {
        let case = sized(name, [5, 8, 64, 16], 8, 64).change(|it| it.mask(Bf16).dropout(rate).backward());
        masks::marked(case, f32::NEG_INFINITY, band)
            .stored(&[Mask], Storage::broadcast(&[0, 1]))
            .stored(&[Q, K, V, Out, OutGrad, QGrad, KGrad, VGrad], Storage::ordered([0, 2, 1, 3]))
    };
    turned(vec![
        sized("no_query_heads_on_some_keys", [2, 0, 5, 64], 2, 7),
        biased(sized("no_queries_under_a_bias", [2, 2, 0, 64], 2, 7), [1, 2, 1, 7]),
        biased(sized("no_keys_under_a_bias", [2, 2, 5, 64], 2, 0), [1, 2, 5, 1]),
        sized("many_heads_on_few_keys", [1, 24, 70, 64], 1, 77),
        sized("long_queries_on_few_keys", [1, 1, 2100, 64], 1, 77),
        causal(sized("long_causal_queries_on_few_keys", [1, 2, 1100, 64], 1, 140)),
        sized("long_queries_with_key_lengths", [2, 1, 1100, 64], 1, 140).with_key_lengths(&[0, 70]),
        sized("long_queries_deterministic", [1, 3, 700, 64], 1, 77).change(ProblemBuilder::deterministic),
        // dQ is exactly zero, as dP and delta cancel.
        Case::new("fp32_equal_keys", Problem::builder(F32, [2, 3, 9, 16]).len_k(14))
            .stored(&[K, V], Storage::broadcast(&[2])),
        banded("band_of_8", 0.0),
        banded("band_of_8_with_dropout", 0.1),
    ])
}

fn mask_gradients() -> Vec<Case> {
    let biased = |name: &str| BACKWARD.case(name).change(|it| it.mask(Bf16));
    let small = Sizes { len_q: 70, len_k: 141, ..BACKWARD };
    // A sum over the keys is the gradient of the log-sum-exp, so without that it would be zero.
    let summed = |axes: usize| {
        let axes: Vec<_> = (0..4).filter(|axis| axes >> axis & 1 == 1).collect();
        let names: String =
            axes.iter().map(|&axis| ["_batch", "_heads", "_queries", "_keys"][axis]).collect();
        trained(small.case(&format!("summed_over{names}")).change(|it| it.mask(Bf16)), &axes).with_lse_grad()
    };
    let with_fills = |fill| {
        move |[batch, head, query, key]: [u32; 4], normal| {
            if key > query + 60 || key < 70 * (batch + head) { fill } else { normal }
        }
    };
    let mut cases: Vec<_> = (1..16).map(summed).collect();
    cases.extend([
        trained(biased("whole"), &[]),
        trained(biased("whole_of_a_shared_mask"), &[]).stored(&[Mask], Storage::broadcast(&[0, 1])),
        trained(biased("whole_of_zeros"), &[]).filled(Mask, |_, _| 0.0),
        trained(biased("cropped"), &[0])
            .stored(&[MaskGrad], Storage { offset: 1, ..Storage::padded([0, 1, 3, 6]) }),
        trained(biased("transposed"), &[1]).stored(&[MaskGrad], Storage::ordered([0, 1, 3, 2])),
        trained(biased("whole_with_infinity"), &[]).filled(Mask, with_fills(f32::NEG_INFINITY)),
        trained(biased("whole_with_min"), &[]).filled(Mask, with_fills(lowest(Bf16))),
        trained(biased("shared_with_min"), &[0]).filled(Mask, with_fills(lowest(Bf16))),
        trained(biased("aligned_rows").change(|it| it.len_k(272)), &[0])
            .filled(Mask, with_fills(lowest(Bf16))),
        trained(biased("fp32_on_bf16").change(|it| it.mask(F32)), &[0]),
        trained(BACKWARD.case_of("fp32", F32, 64).change(|it| it.mask(F32)), &[1]),
        trained(biased("deterministic").change(ProblemBuilder::deterministic), &[0, 1]),
    ]);
    for (name, axes) in [("whole_with_everything", &[][..]), ("shared_with_everything", &[0])] {
        let case = biased(name).change(|it| it.causal(BottomRight).softcap(2.0).dropout(0.1));
        cases.push(trained(case.with_key_lengths(&[200, 65]), axes));
    }
    cases
}

fn lse_gradients() -> Vec<Case> {
    let empty_rows = |[_, _, query, _]: [u32; 4], normal| f32::from(query % 3 != 1 && normal > 0.0);
    let cases = [
        BACKWARD.case("alone").filled(OutGrad, |_, _| 0.0),
        BACKWARD.case("with_the_output"),
        BACKWARD.case("with_dropout").change(|it| it.dropout(0.5)),
        BACKWARD.case("with_empty_rows").change(|it| it.mask(Bool)).filled(Mask, empty_rows),
        BACKWARD.case("with_no_value_dim").change(|it| it.head_dim_v(0)),
        BACKWARD.case_of("fp32", F32, 64),
    ];
    cases.map(Case::with_lse_grad).into()
}

fn deterministic() -> Vec<Case> {
    let band = |[.., query, key]: [u32; 4]| (query + 100).wrapping_sub(key) < 90;
    // With so many tiles of keys that the order of their sums would show.
    let shape = Sizes { len_q: 139, len_k: 531, ..BACKWARD };
    let cases = [
        shape.case("plain"),
        shape.case_of("causal_d128", F16, 128).change(|it| it.causal(TopLeft).len_k(139)),
        shape.case_of("d256", Bf16, 256).change(|it| it.len_k(277)),
        shape
            .case("dropout_and_rules")
            .change(|it| it.dropout(0.5).causal(BottomRight).window(240, 0))
            .with_key_lengths(&[525, 2]),
        masks::marked(shape.case("band").change(|it| it.mask(Bool)), 0.0, band),
    ];
    cases.map(|case| case.change(ProblemBuilder::deterministic)).into()
}
