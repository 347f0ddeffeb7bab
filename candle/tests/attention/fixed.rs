//! Batches whose sequences have one length.

use candle_core::{
    CustomOp3,
    DType::{BF16, F16, F32},
    Device, Result, Tensor, Var,
};
use sdpa_tune_candle::*;

use crate::{reference::*, support::*};

const CAUSAL_OP: FlashAttn = FlashAttn {
    softmax_scale: SCALE,
    alibi_slopes: None,
    window_size_left: None,
    window_size_right: Some(0),
    softcap: None,
};

fn causal([q, k, v]: [&Tensor; 3]) -> Result<Tensor> {
    flash_attn(q, k, v, SCALE, true)
}

#[test]
fn the_last_query_meets_the_last_key() -> Result<()> {
    // In the second, the first queries see nothing.
    for (queries, keys) in [(37, 50), (50, 37)] {
        check_training(&inputs(&[2, queries], &[2, keys], BF16)?, &|it| CAUSAL.fixed(it), &causal)?;
    }
    Ok(())
}

#[test]
fn f16_and_f32_are_served() -> Result<()> {
    let plain: Attend = &|[q, k, v]| flash_attn(q, k, v, SCALE, false);
    check_forward(&inputs(&[2, 37], &[2, 50], F16)?, &|it| PLAIN.fixed(it), plain)?;
    // With a narrower V, which shapes the output.
    let [q, k, _] = inputs(&[2, 37], &[2, 50], F32)?;
    check_training(&[q, k, random(3, &[2, 50, HEADS_KV, 32], F32)?], &|it| PLAIN.fixed(it), plain)
}

#[test]
fn either_side_of_a_window_may_be_open() -> Result<()> {
    let (inputs, few_keys) = (inputs(&[2, 37], &[2, 50], BF16)?, inputs(&[2, 37], &[2, 2], BF16)?);
    let sides = [(Some(9), Some(3)), (Some(9), None), (None, Some(3)), (Some(usize::MAX), Some(0))];
    sides.into_iter().try_for_each(|(left, right)| {
        let ours: Attend = &|[q, k, v]| flash_attn_windowed(q, k, v, SCALE, left, right);
        let reference: Attend = &|it| Rules { left, right, ..PLAIN }.fixed(it);
        check_forward(&inputs, reference, ours)?;
        // A side still counts where it is wider than all keys.
        check_forward(&few_keys, reference, ours)
    })
}

#[test]
fn alibi_counts_from_the_diagonal() -> Result<()> {
    let inputs = inputs(&[2, 37], &[2, 50], BF16)?;
    // A view with an offset and a stride.
    let slopes =
        Tensor::new(&SLOPES.map(|slope| [f32::NAN, slope]), gpu())?.t()?.narrow(0, 1, 1)?.squeeze(0)?;
    assert_eq!(slopes.stride(), [2]);
    let rules = Rules { slopes: Some(&SLOPES), ..PLAIN };
    for causal in [false, true] {
        let ours: Attend = &|[q, k, v]| flash_attn_alibi(q, k, v, &slopes, SCALE, causal);
        check_forward(&inputs, &|it| Rules { right: causal.then_some(0), ..rules }.fixed(it), ours)?;
    }
    let ours: Attend = &|[q, k, v]| flash_attn_alibi_windowed(q, k, v, &slopes, SCALE, Some(9), Some(3));
    check_forward(&inputs, &|it| Rules { left: Some(9), right: Some(3), ..rules }.fixed(it), ours)
}

#[test]
fn a_softcap_comes_before_alibi() -> Result<()> {
    let (inputs, slopes) = (inputs(&[2, 37], &[2, 50], BF16)?, Tensor::new(&SLOPES, gpu())?);
    let rules = Rules { left: Some(9), right: Some(3), slopes: Some(&SLOPES), softcap: Some(2.0) };
    check_training(&inputs, &|it| rules.fixed(it), &|[q, k, v]| {
        flash_attn_alibi_windowed_softcap(q, k, v, Some(&slopes), SCALE, Some(9), Some(3), 2.0)
    })?;
    check_forward(&inputs, &|it| CAUSAL.fixed(it), &|[q, k, v]| {
        flash_attn_alibi_windowed_softcap(q, k, v, None, SCALE, None, Some(0), -1.0)
    })
}

/// Checks the views that `cut` takes of one buffer, forward and backward.
fn check_views(shape: &[usize], cut: impl Fn(&Tensor) -> Result<[Tensor; 4]>) -> Result<()> {
    let buffer = random(5, shape, BF16)?;
    let [q, k, v, out_grad] = cut(&buffer.to_device(gpu())?)?;
    let out = q.apply_op3(&k, &v, CAUSAL_OP)?;
    // Directly, as autograd would make the output's gradient contiguous.
    let (Some(q_grad), Some(k_grad), Some(v_grad)) = CAUSAL_OP.bwd(&q, &k, &v, &out, &out_grad)? else {
        panic!("a gradient is missing")
    };
    let [q, k, v, out_grad] = cut(&buffer)?;
    let inputs = each(&[q, k, v], Tensor::contiguous)?;
    check_output(&inputs, &|it| CAUSAL.fixed(it), &out)?;
    check_gradients(&inputs, &|it| CAUSAL.fixed(it), &out_grad.contiguous()?, &[q_grad, k_grad, v_grad])
}

/// Q, K, V and the output's gradient, side by side in the heads of one tensor.
fn split_heads(fused: &Tensor) -> Result<[Tensor; 4]> {
    Ok([fused.narrow(2, 0, 4)?, fused.narrow(2, 4, 2)?, fused.narrow(2, 6, 2)?, fused.narrow(2, 8, 4)?])
}

#[test]
fn views_are_read_where_they_lie() -> Result<()> {
    check_views(&[2, 37, 12, DIM], split_heads)?;
    check_views(&[2, 12, 40, DIM], |it| split_heads(&it.transpose(1, 2)?.narrow(1, 3, 37)?))?;
    check_views(&[1, 37, 12, DIM], |it| split_heads(&it.broadcast_as((2, 37, 12, DIM))?))
}

#[test]
fn rows_need_not_be_aligned_or_contiguous() -> Result<()> {
    check_views(&[2, 37, 12, DIM + 8], |it| split_heads(&it.narrow(3, 1, DIM)?))?;
    check_views(&[2, 37, DIM, 12], |it| split_heads(&it.transpose(2, 3)?))
}

#[test]
fn gradients_flow_through_views_and_add_up() -> Result<()> {
    // K is also V, and all lie with their heads first.
    let shared = |attend: Attend, [q, k, v]: [&Tensor; 3]| {
        let kv = (k + v)?.transpose(1, 2)?;
        attend([&q.transpose(1, 2)?, &kv, &kv])
    };
    let inputs = each(&inputs(&[2, 37], &[2, 50], BF16)?, |it| it.transpose(1, 2)?.contiguous()? * 0.7)?;
    check_training(&inputs, &|it| shared(&|it| CAUSAL.fixed(it), it), &|it| shared(&causal, it))
}

#[test]
fn one_variable_is_enough_for_a_gradient() -> Result<()> {
    let [q, k, v] = on_gpu(&inputs(&[2, 37], &[2, 37], BF16)?)?;
    assert!(!causal([&q, &k, &v])?.track_op());
    let v = Var::from_tensor(&v)?;
    let out = causal([&q, &k, &v])?;
    let grads = loss(&out, &Tensor::ones(out.shape(), BF16, &Device::Cpu)?)?.backward()?;
    // Each row's weights add up to 1.
    let mean = values(grads.get(&v).unwrap())?.iter().sum::<f64>() / out.elem_count() as f64;
    assert!((mean - 1.0).abs() < 0.01, "{mean}");
    Ok(())
}

#[test]
fn empty_calls_give_zeros() -> Result<()> {
    for (batch, queries, keys) in [(0, 37, 50), (2, 0, 50), (2, 37, 0)] {
        let inputs = on_gpu(&inputs(&[batch, queries], &[batch, keys], BF16)?)?;
        let [q, k, v] = each(&inputs, Var::from_tensor)?;
        let out = causal([&q, &k, &v])?;
        let grads = loss(&out, &random(4, out.dims(), BF16)?)?.backward()?;
        for (result, like) in
            [&q, &k, &v].map(|it| (grads.get(it).unwrap(), it)).into_iter().chain([(&out, &q)])
        {
            assert_eq!(result.dims(), like.dims());
            assert!(values(result)?.iter().all(|&it| it == 0.0));
        }
    }
    Ok(())
}
