//! Bad arguments are errors that name them.

use candle_core::{
    CudaStorage, CustomOp3,
    DType::{self, BF16, F16, F32, F64, I32, I64, U32},
    Device, Error, Result, Storage, Tensor, Var,
    op::BackpropOp,
};
use sdpa_tune_candle::{sdpa_tune::ErrorKind, *};

use crate::{reference::*, support::*};

fn zeros(shape: &[usize], dtype: DType) -> Tensor {
    Tensor::zeros(shape, dtype, gpu()).unwrap()
}

#[test]
fn q_k_and_v_must_agree() -> Result<()> {
    let (good, half) = (zeros(&[2, 5, 4, 8], BF16), |shape: &[usize]| zeros(shape, BF16));
    for (k, v, words) in [
        (&zeros(good.dims(), F16), &good, "are [BF16, F16, BF16]"),
        (&half(&[5, 4, 8]), &good, "k has shape [5, 4, 8]; give it as [batch, keys, heads, dim]"),
        (&half(&[2, 5, 4, 16]), &good, "the same head dim"),
        (&half(&[1, 5, 4, 8]), &good, "the same batch"),
        (&good, &half(&[1, 5, 4, 8]), "a value for each key"),
        (&good, &half(&[2, 4, 4, 8]), "a value for each key"),
        (&half(&[2, 5, 3, 8]), &good, "Q has 4 heads and K has 3"),
        (&good, &half(&[2, 5, 0, 8]), "Q has 4 heads and V has 0"),
        (&good.to_device(&Device::Cpu)?, &good, "device mismatch"),
    ] {
        assert_refused(flash_attn(&good, k, v, SCALE, false), words);
    }
    let short = CudaStorage::wrap_cuda_slice(
        gpu().as_cuda_device()?.alloc_zeros::<f32>(319)?,
        gpu().as_cuda_device()?.clone(),
    );
    for (all, words) in [
        (zeros(good.dims(), F64), "all F16, all BF16 or all F32"),
        (half(&[]), "q has shape []"),
        (good.to_device(&Device::Cpu)?, "on the CPU"),
        (
            Tensor::from_storage(Storage::Cuda(short), good.shape(), BackpropOp::none(), false),
            "leaves its storage",
        ),
    ] {
        assert_refused(flash_attn(&all, &all, &all, SCALE, false), words);
    }
    let next: Attend = &|[q, k, v]| flash_attn(q, k, v, SCALE, true);
    check_forward(&inputs(&[2, 37], &[2, 50], BF16)?, &|it| CAUSAL.fixed(it), next)
}

#[test]
fn an_error_of_the_core_keeps_its_kind() {
    let wide = zeros(&[1, 1, 1, 1032], BF16);
    let Err(Error::Cuda(cause)) = flash_attn(&wide, &wide, &wide, SCALE, false) else {
        panic!("no such error")
    };
    assert_eq!(cause.downcast_ref::<sdpa_tune::Error>().map(|it| it.kind()), Some(ErrorKind::Unsupported));
}

#[test]
fn slopes_and_numbers_are_checked() -> Result<()> {
    let x = zeros(&[2, 5, 4, 8], BF16);
    for (slopes, words) in [
        (zeros(&[4], BF16), "alibi_slopes is BF16"),
        (zeros(&[3], F32), "give F32 of shape [4]"),
        (Tensor::new(&SLOPES, &Device::Cpu)?, "alibi_slopes is not on a CUDA device"),
        (Tensor::new(&SLOPES, &Device::new_cuda(0)?)?, "alibi_slopes is on CudaDevice"),
    ] {
        assert_refused(flash_attn_alibi(&x, &x, &x, &slopes, SCALE, false), words);
    }
    assert_refused(flash_attn(&x, &x, &x, f32::NAN, false), "scale is NaN");
    assert_refused(
        flash_attn_alibi_windowed_softcap(&x, &x, &x, None, SCALE, None, None, f32::NAN),
        "softcap is NaN",
    );
    Ok(())
}

#[test]
fn backward_checks_its_own_arguments() -> Result<()> {
    let x = zeros(&[2, 5, 4, 8], BF16);
    let op = |alibi_slopes| FlashAttn {
        softmax_scale: SCALE,
        alibi_slopes,
        window_size_left: None,
        window_size_right: None,
        softcap: None,
    };
    assert_refused(op(None).bwd(&x, &x, &x, &x, &zeros(x.dims(), F32)), "the output's gradient is F32");
    assert_refused(
        op(None).bwd(&x, &x, &x, &x.narrow(1, 0, 4)?, &x),
        "the output is BF16 of shape [2, 4, 4, 8]",
    );
    let learned = Var::new(&SLOPES, gpu())?.into_inner();
    assert_refused(op(Some(learned)).bwd(&x, &x, &x, &x, &x), "alibi_slopes get no gradient");
    Ok(())
}

#[test]
fn offsets_are_checked() -> Result<()> {
    let (x, good) = (zeros(&[5, 4, 8], BF16), zeros(&[3], U32));
    for (keys, words) in [
        (zeros(&[3], I64), "seqlens_k is I64"),
        (zeros(&[1], U32), "of shape [1]"),
        (zeros(&[3, 1], U32), "of shape [3, 1]"),
        (zeros(&[4], U32), "seqlens_q has 3 offsets and seqlens_k has 4"),
        (zeros(&[1], U32).broadcast_as(3)?, "make it contiguous"),
        (good.to_device(&Device::Cpu)?, "seqlens_k is not on a CUDA device"),
    ] {
        assert_refused(flash_attn_varlen(&x, &x, &x, &good, &keys, 5, 5, SCALE, false), words);
    }
    let batched = x.unsqueeze(0)?;
    assert_refused(
        flash_attn_varlen(&batched, &x, &x, &good, &good, 5, 5, SCALE, false),
        "[queries, heads, dim]",
    );
    Ok(())
}

#[test]
fn a_paged_call_is_checked() -> Result<()> {
    let (q, k, ends) = (zeros(&[5, 4, 8], BF16), zeros(&[3, 16, 4, 8], BF16), zeros(&[3], U32));
    let attend = |v: &Tensor, table: &Tensor, ranges, page| {
        flash_attn_varlen_paged_windowed(
            &q,
            &k,
            v,
            &ends,
            &ends,
            table,
            ranges,
            5,
            5,
            SCALE,
            None,
            Some(0),
            page,
            None,
        )
    };
    let (table, ranges) = (zeros(&[2, 1], U32), zeros(&[2, 1, 2], I32));
    assert_refused(attend(&k, &table, Some(&ranges), 16), "mm_prefix_ranges is not supported");
    assert_refused(attend(&k, &table, None, 32), "page_block_size = 32");
    assert_refused(attend(&k.narrow(0, 0, 2)?, &table, None, 16), "a value for each key");
    assert_refused(attend(&k, &zeros(&[1, 2], U32), None, 16), "of shape [2, pages]");
    assert_refused(attend(&k, &zeros(&[2, 1], I64), None, 16), "block_table is I64");
    assert_refused(
        attend(&k, &table.to_device(&Device::Cpu)?, None, 16),
        "block_table is not on a CUDA device",
    );
    Ok(())
}
