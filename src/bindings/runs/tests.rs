use proptest::prelude::*;

use super::*;
use crate::problem::Operand::{K, Mask, MaskGrad, MaskSummary, Out, Q, V};

/// Dense, with its dimensions in memory in this order.
fn stored(shape: &[usize], order: &[usize]) -> View {
    let (mut strides, mut step) = (vec![0; shape.len()], 1);
    for &dimension in order.iter().rev() {
        strides[dimension] = step;
        step *= shape[dimension];
    }
    View { shape: shape.to_vec(), strides, address: 0 }
}

fn dense(shape: &[usize]) -> View {
    stored(shape, &Vec::from_iter(0..shape.len()))
}

fn runs(settings: &str, tensors: &[(Operand, View)]) -> Runs {
    Runs::new(format!("dtype = 'fp32'\n{settings}").parse().unwrap(), tensors).unwrap()
}

/// The counts of the loops, and the batch and the heads of Q, K and V in each run.
fn outline(runs: &Runs) -> (Vec<usize>, [u32; 4]) {
    let Problem { q, k, v, .. } = runs.problem;
    (runs.loops.0.iter().map(|it| it.0).collect(), [q.sizes[0], q.sizes[1], k.sizes[1], v.sizes[1]])
}

fn self_attention(q: &View) -> Vec<(Operand, View)> {
    [Q, K, V, Out].map(|operand| (operand, q.clone())).to_vec()
}

#[test]
fn dense_batch_dimensions_are_one_run() {
    let tensors = [self_attention(&dense(&[2, 3, 4, 5, 6, 8])), vec![(Mask, dense(&[6, 6]))]].concat();
    assert_eq!(outline(&runs("mask = 'bool'", &tensors)), (vec![], [24, 5, 5, 5]));
}

#[test]
fn under_dropout_each_seed_is_one_run_whatever_the_strides() {
    for order in [[0, 1, 2, 3, 4], [2, 1, 3, 0, 4]] {
        let with_seeds = |shape| {
            let tensors =
                [self_attention(&stored(&[2, 3, 5, 6, 8], &order)), vec![(Operand::Seed, dense(shape))]];
            runs("dropout = 0.5", &tensors.concat())
        };
        assert_eq!(outline(&with_seeds(&[2])), (vec![], [6, 5, 5, 5]));
        assert_eq!(outline(&with_seeds(&[2, 1, 2])), (vec![2], [3, 5, 5, 5]));
        assert_eq!(with_seeds(&[2, 1, 2]).loops.offset(1, 4), 16);
    }
}

#[test]
fn a_group_dimension_becomes_grouped_heads() {
    let (q, kv) = (stored(&[2, 3, 4, 6, 8], &[0, 3, 1, 2, 4]), stored(&[2, 3, 1, 9, 8], &[0, 3, 1, 2, 4]));
    let tensors = [(Q, q.clone()), (K, kv.clone()), (V, kv), (Out, q)];
    assert_eq!(outline(&runs("", &tensors)), (vec![], [2, 12, 3, 3]));
}

fn stubborn() -> Vec<(Operand, View)> {
    let q = dense(&[50, 2, 3, 5, 8]);
    let (k, v, mask) = (dense(&[50, 1, 3, 5, 8]), dense(&[1, 2, 3, 5, 8]), dense(&[2, 1, 5, 5]));
    vec![(Q, q.clone()), (K, k), (V, v), (Out, q), (Mask, mask)]
}

#[test]
fn dimensions_that_no_stride_joins_are_axes_of_one_batch() {
    let tensors = [stubborn(), vec![(Operand::KeyLengths, dense(&[50, 2]))]].concat();
    let runs = runs("mask = 'bool'", &tensors);
    assert_eq!(outline(&runs), (vec![], [100, 3, 3, 3]));
    let axes = |operand| Vec::from_iter(runs.problem.tensor(operand).batch_axes().iter().rev());
    assert_eq!([Q, K, Mask].map(axes), [vec![(100, 120)], vec![(50, 120), (2, 0)], vec![(50, 0), (2, 25)]]);
}

#[test]
fn a_fourth_such_dimension_is_looped_over() {
    let tensors =
        [self_attention(&dense(&[5, 2, 3, 4, 6, 7, 8])), vec![(Mask, dense(&[2, 1, 4, 1, 7, 7]))]].concat();
    assert_eq!(outline(&runs("mask = 'bool'", &tensors)), (vec![5], [24, 6, 6, 6]));
}

#[test]
fn a_masks_gradient_is_summed_over_all_of_the_batch_or_none_or_as_the_mask_is_shared() {
    let entries = |shape: &[usize]| {
        let runs =
            runs("mask = 'fp32'\nbackward = true", &[stubborn(), vec![(MaskGrad, dense(shape))]].concat());
        (!runs.collide()).then(|| runs.problem.tensor(MaskGrad).sizes[0])
    };
    let shapes: [&[usize]; 4] = [&[5, 5], &[2, 1, 5, 5], &[50, 2, 1, 5, 5], &[50, 1, 1, 5, 5]];
    assert_eq!(shapes.map(entries), [Some(1), Some(2), Some(100), None]);
}

#[test]
fn a_mask_keeps_its_own_strides() {
    let strides = |mask: View| {
        let tensors = [self_attention(&dense(&[2, 3, 5, 8])), vec![(Mask, mask)]].concat();
        runs("mask = 'bool'", &tensors).layout(Mask).unwrap().1
    };
    assert_eq!(strides(View { shape: vec![2, 1, 1, 5], ..dense(&[2, 1, 1, 9]) }), [9, 0, 0, 1]);
    assert_eq!(strides(dense(&[5, 1])), [0, 0, 1, 0]);
}

/// Where each matrix starts, in order.
fn starts(steps: &[(usize, usize)]) -> Vec<usize> {
    let distinct = steps.iter().filter(|(_, stride)| *stride != 0);
    distinct.fold(vec![0], |starts, &(size, stride)| {
        starts.into_iter().flat_map(|start| (0..size).map(move |index| start + index * stride)).collect()
    })
}

/// Of these leading sizes or 1, in any order, and perhaps cropped.
fn scrambled(leading: Vec<usize>, may_broadcast: bool) -> impl Strategy<Value = View> {
    let rank = leading.len() + 2;
    let order = Just(Vec::from_iter(0..rank)).prop_shuffle();
    (order, prop::collection::vec(0..5, rank)).prop_map(move |(order, draws)| {
        let own = leading
            .iter()
            .zip(&draws)
            .map(|(&size, &draw)| if may_broadcast && draw == 0 { 1 } else { size });
        let shape: Vec<_> = own.chain([2, 2]).collect();
        let room: Vec<_> =
            shape.iter().zip(&draws).map(|(size, &draw)| size + usize::from(draw == 1)).collect();
        View { shape, ..stored(&room, &order) }
    })
}

proptest! {
    #[test]
    fn each_run_finds_its_matrices_in_a_summary(
        (q, kv, mask) in prop::collection::vec(1_usize..4, 0..5).prop_flat_map(|leading| {
            (scrambled(leading.clone(), false), scrambled(leading.clone(), true), scrambled(leading, true))
        })
    ) {
        let scanned = starts(&super::super::scans::distinct_matrices(&mask));
        let summary = dense(&[scanned.len(), 16]);
        let rank = q.shape.len();
        let tensors = [(Q, q.clone()), (K, kv.clone()), (V, kv), (Out, q), (Mask, mask), (MaskSummary, summary)];
        let runs = runs("mask = 'bool'", &tensors);
        if runs.operands.contains(&MaskSummary) {
            let mask = runs.problem.tensor(Mask);
            let axes = mask.batch_axes().iter().rev().chain([(mask.sizes[1], mask.strides[1])]);
            let own = starts(&Vec::from_iter(axes.map(|(size, stride)| (size as usize, stride as usize))));
            for turn in 0..runs.loops.turns() {
                let (start, first) = (runs.loops.offset(turn, 4), runs.loops.offset(turn, 5) / 16);
                prop_assert_eq!(&scanned[first..][..own.len()], Vec::from_iter(own.iter().map(|at| start + at)));
            }
        } else {
            prop_assert!(rank > 4);
        }
    }
}
