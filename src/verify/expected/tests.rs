use super::*;
use crate::{
    problem::{Causal, ProblemBuilder, Weights},
    verify::HostTensor,
};

/// The first 100 queries see no key.
fn builder() -> ProblemBuilder {
    Problem::builder(DType::Bf16, [2, 2, 250, 16]).len_k(150).causal(Causal::BottomRight)
}

fn inputs(builder: ProblemBuilder) -> Inputs {
    Inputs::random(&builder.build().unwrap(), 1)
}

/// The exact outputs, but for `change` added to one element of that in `operand`.
fn spans(all: &Expected, operand: Operand, at: [u32; 4], change: f32) -> Vec<Vec<u8>> {
    let span = |output: &Output| {
        let element = |index @ [batch, head, row, column]: [u32; 4]| {
            let exact = output.reference[&[batch, head, row]][column as usize].exact;
            exact as f32 + if (output.operand, index) == (operand, at) { change } else { 0.0 }
        };
        HostTensor::from_fn(output.layout, element).period().to_vec()
    };
    all.outputs.iter().map(span).collect()
}

/// With a maximum that is `lag` below the row's, and a sum that is `factor` times the row's.
fn stats(all: &Expected, lag: f64, factor: f64) -> Vec<u8> {
    let pair = |row: &Statistics| [(row.maximum - lag) as f32, (row.sum * factor) as f32];
    bytemuck::cast_slice(&all.statistics.iter().map(pair).collect::<Vec<_>>()).to_vec()
}

#[test]
fn one_wrong_element_is_found_and_named() {
    let all = Expected::all_rows(&inputs(builder().weights(Weights::Averaged)));
    let check = |operand, at, change| all.check(&spans(&all, operand, at, change));
    assert!(check(Operand::Out, [0; 4], 0.0).unwrap().tolerance < 0.05);
    assert!(check(Operand::Out, [1, 0, 233, 5], 0.05).unwrap_err().0.starts_with("Out[1, 0, 233, 5]"));
    assert!(check(Operand::Out, [1, 0, 233, 5], f32::NAN).is_err());
    assert!(check(Operand::Out, [0, 0, 7, 0], 1e-20).is_err(), "an empty row is exactly zero");
    assert!(check(Operand::Weights, [1, 0, 233, 5], 0.02).is_err());
    assert!(check(Operand::Weights, [1, 0, 133, 34], 1e-20).is_err(), "a hidden key weighs exactly zero");
}

#[test]
fn one_wrong_element_of_any_gradient_is_found() {
    let biased = builder().key_lengths().mask(DType::F32).mask_grad([1, 2, 250, 150]).backward();
    let all = Expected::all_rows(&inputs(biased));
    let check = |operand, at, change| all.check(&spans(&all, operand, at, change));
    assert!(check(Operand::QGrad, [0; 4], 0.0).is_ok());
    for (operand, unreached) in
        [(Operand::QGrad, 7), (Operand::KGrad, 140), (Operand::VGrad, 140), (Operand::MaskGrad, 7)]
    {
        let found = check(operand, [0, 1, if unreached == 7 { 240 } else { 20 }, 5], 0.2).unwrap_err();
        assert!(found.0.starts_with(&format!("{operand:?}[0, 1, ")), "{found}");
        assert!(check(operand, [0, 1, unreached, 5], 1e-20).is_err(), "{operand:?} is exactly zero there");
    }
}

#[test]
fn nan_is_found_outside_the_sample() {
    let inputs = inputs(builder());
    let (all, sampled) = (Expected::all_rows(&inputs), Expected::sampled_rows(&inputs));
    let unsampled = |query: &u32| sampled.outputs[0].rows().all(|row| row != [1, 1, *query]);
    let at = [1, 1, (200..).find(unsampled).unwrap(), 3];
    assert!(sampled.check(&spans(&all, Operand::Out, at, 0.0)).is_ok());
    assert!(sampled.check(&spans(&all, Operand::Out, at, f32::NAN)).is_err());
}

#[test]
fn statistics_may_keep_an_old_maximum_but_not_a_wrong_sum() {
    let all = Expected::all_rows(&inputs(builder()));
    let check = |lag: f64, factor: f64, lse_error: f64| {
        let lse = |row: &Statistics| (row.maximum + row.sum.ln() + lse_error) as f32;
        let lse: Vec<_> = all.statistics.iter().map(lse).collect();
        all.check_stats(&stats(&all, lag, factor), bytemuck::cast_slice(&lse))
    };
    assert!(check(3.0, 3_f64.exp(), 0.0).is_ok());
    assert!(check(0.0, 1.02, 0.0).is_err());
    assert!(check(0.0, 1.0, 0.02).unwrap_err().0.contains("log-sum-exp"));
}

#[test]
fn sampled_gradients_are_right_and_no_looser_than_all() {
    let shared = builder().heads_kv(1).dropout(0.1).mask(DType::Bf16).mask_grad([1, 2, 250, 150]).backward();
    let packed = Problem::builder(DType::Bf16, [1, 2, 250, 16]).heads_kv(1).packed(5).backward();
    for builder in [shared.clone(), shared.strides(Operand::Out, [16, 32, 1 << 15, 1]), packed] {
        let inputs = inputs(builder);
        let (all, forward) = (Expected::all_rows(&inputs), Expected::all_rows(&inputs.forward()));
        let out = spans(&forward, Operand::Out, [0; 4], 0.0).remove(0);
        let sampled = |stats: Vec<u8>| {
            let piece = |(operand, range): &Piece| {
                (if *operand == Operand::Out { &out } else { &stats })
                    [range.start as usize..range.end as usize]
                    .to_vec()
            };
            let read = |pieces: &[Piece]| Ok::<_, Error>(pieces.iter().map(piece).collect());
            Expected::sampled_rows(&inputs).with_sampled_keys(&inputs, read)
        };
        assert!(
            sampled(stats(&forward, 0.0, 1.02)).unwrap_err().to_string().contains("forward call is wrong")
        );
        let sampled = sampled(stats(&forward, 3.0, 3_f64.exp())).unwrap();
        assert!(sampled.check(&spans(&all, Operand::QGrad, [0; 4], 0.0)).is_ok());
        for (few, whole) in sampled.outputs.iter().zip(&all.outputs) {
            assert!(
                few.tolerance <= 1.1 * whole.tolerance,
                "{:?}: {} {}",
                few.operand,
                few.tolerance,
                whole.tolerance
            );
            let [batch, head, row] = few.rows().last().unwrap();
            assert!(sampled.check(&spans(&all, few.operand, [batch, head, row, 0], 0.2)).is_err());
        }
    }
}

#[test]
fn a_sample_bounds_the_largest_scores_from_below() {
    let inputs = inputs(builder().max_scores());
    let (all, sampled) = (Expected::all_rows(&inputs), Expected::sampled_rows(&inputs));
    let check = |change| sampled.check(&spans(&all, Operand::MaxScores, [1, 1, 0, 0], change));
    assert!(check(0.0).is_ok() && check(-100.0).is_err() && check(f32::NAN).is_err());
}
