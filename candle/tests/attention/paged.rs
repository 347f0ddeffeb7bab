//! Keys and values in pages.

use candle_core::{
    DType::{BF16, I32},
    Device, Result, Tensor, Var,
};
use sdpa_tune_candle::flash_attn_varlen_paged_windowed;

use crate::{reference::*, support::*};

const PAGE: usize = 16;
const PAGES: usize = 8;
const UNUSED: u32 = u32::MAX;
const TABLE: [[u32; 3]; 3] = [[7, 2, UNUSED], [5, 0, 3], [1, UNUSED, UNUSED]];
const KEYS: [u32; 4] = [0, 20, 61, 77];
/// A prompt, a step and a chunk.
const MIXED: [u32; 4] = [0, 20, 21, 26];
const STEPS: [u32; 4] = [0, 1, 2, 3];

/// Puts packed rows into the pages of `TABLE`, with NaN in all other places.
fn scatter(packed: &Tensor) -> Result<Tensor> {
    let mut rows = vec![Tensor::full(f32::NAN, (HEADS_KV, DIM), &Device::Cpu)?.to_dtype(BF16)?; PAGES * PAGE];
    for (pages, ends) in TABLE.iter().zip(KEYS.windows(2)) {
        for (key, row) in (ends[0]..ends[1]).enumerate() {
            rows[pages[key / PAGE] as usize * PAGE + key % PAGE] = packed.get(row as usize)?;
        }
    }
    Tensor::stack(&rows, 0)?.reshape((PAGES, PAGE, HEADS_KV, DIM))
}

fn attend([q, k, v]: [&Tensor; 3], queries: [u32; 4], table: &Tensor, rules: Rules) -> Result<Tensor> {
    let max_q = queries.windows(2).map(|ends| (ends[1] - ends[0]) as usize).max().unwrap();
    let (queries, keys) = (Tensor::new(&queries, gpu())?, Tensor::new(&KEYS, gpu())?);
    let (Rules { left, right, .. }, cap) = (rules, rules.softcap.map(|cap| cap as f32));
    flash_attn_varlen_paged_windowed(
        q, k, v, &queries, &keys, table, None, max_q, 41, SCALE, left, right, PAGE, cap,
    )
}

/// `place` takes a cache to the GPU.
fn check(queries: [u32; 4], table: &Tensor, rules: Rules, place: fn(Tensor) -> Result<Tensor>) -> Result<()> {
    let inputs = inputs(&[queries[3] as usize], &[77], BF16)?;
    let [q, k, v] = &inputs;
    let out =
        attend([&q.to_device(gpu())?, &place(scatter(k)?)?, &place(scatter(v)?)?], queries, table, rules)?;
    check_output(&inputs, &|it| rules.packed(it, &queries, &KEYS), &out)
}

fn as_it_is(cache: Tensor) -> Result<Tensor> {
    cache.to_device(gpu())
}

#[test]
fn pages_are_as_packed_keys() -> Result<()> {
    let table = Tensor::new(&TABLE, gpu())?;
    check(MIXED, &table, CAUSAL, as_it_is)?;
    check(STEPS, &table, CAUSAL, as_it_is)?;
    check(MIXED, &table, Rules { left: Some(9), right: Some(3), softcap: Some(2.0), slopes: None }, as_it_is)
}

#[test]
fn the_cache_and_its_table_may_be_views() -> Result<()> {
    let signed = Tensor::new(&TABLE.map(|row| row.map(|page| page as i32)), &Device::Cpu)?;
    let padded = Tensor::cat(&[&Tensor::zeros((3, 1), I32, &Device::Cpu)?, &signed], 1)?.contiguous()?;
    let heads_first = |cache: Tensor| cache.transpose(1, 2)?.contiguous()?.to_device(gpu())?.transpose(1, 2);
    check(MIXED, &padded.to_device(gpu())?.narrow(1, 1, 3)?, CAUSAL, heads_first)?;
    check(MIXED, &signed.t()?.contiguous()?.to_device(gpu())?.t()?, CAUSAL, as_it_is)
}

#[test]
fn a_variable_passes_forward_but_not_backward() -> Result<()> {
    let inputs = inputs(&[26], &[77], BF16)?;
    let [q, k, v] = &inputs;
    let [q, k, v] = on_gpu(&[q.clone(), scatter(k)?, scatter(v)?])?;
    let out =
        attend([&Var::from_tensor(&q)?.into_inner(), &k, &v], MIXED, &Tensor::new(&TABLE, gpu())?, CAUSAL)?;
    check_output(&inputs, &|it| CAUSAL.packed(it, &MIXED, &KEYS), &out)?;
    assert_refused(loss(&out, &inputs[0])?.backward(), "a paged call has no gradients");
    Ok(())
}

#[test]
fn bad_lengths_and_pages_give_nan_or_zeros() -> Result<()> {
    let [q, k, v] = on_gpu(&inputs(&[3], &[PAGES, PAGE], BF16)?)?;
    let (queries, no_ranges) = (Tensor::new(&STEPS, gpu())?, Tensor::zeros((3, 0, 2), I32, gpu())?);
    // Of the second sequence.
    let output = |keys: [u32; 4], table: [[u32; 3]; 3]| {
        let (keys, table, ranges) =
            (Tensor::new(&keys, gpu())?, Tensor::new(&table, gpu())?, Some(&no_ranges));
        let out = flash_attn_varlen_paged_windowed(
            &q,
            &k,
            &v,
            &queries,
            &keys,
            &table,
            ranges,
            1,
            99,
            SCALE,
            None,
            Some(0),
            PAGE,
            None,
        );
        values(&out?.to_device(&Device::Cpu)?.get(1)?)
    };
    assert!(output(KEYS, TABLE)?.iter().all(|it| it.is_normal()));
    assert!(output([0, 20, 19, 35], TABLE)?.iter().all(|&it| it == 0.0));
    assert!(output([0, 20, 69, 85], TABLE)?.iter().all(|it| it.is_nan()));
    assert!(output(KEYS, [TABLE[0], [5, PAGES as u32, 3], TABLE[2]])?.iter().all(|it| it.is_nan()));
    Ok(())
}
