//! Batches whose sequences lie end to end, with their keys packed likewise or in pages.

use candle_core::{Result, Tensor, bail};

use crate::call::{Call, Packing};

/// [`flash_attn`](crate::flash_attn) on sequences that lie end to end, in tensors of (tokens, heads, dim).
///
/// `seqlens_q` and `seqlens_k` are offsets, as u32 on the device: each sequence's first row, and then the end
/// of the last. A row that no sequence has gets zeros. If offsets fall or leave the tensors, or a sequence is
/// longer than its `max_seqlen`, all results are NaN.
pub fn flash_attn_varlen(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    let packing = Some(Packing::new(seqlens_q, seqlens_k, max_seqlen_q, max_seqlen_k)?);
    let window = [None, causal.then_some(0)];
    Call { scale: softmax_scale, window, slopes: None, softcap: None, packing }.apply(q, k, v)
}

/// [`flash_attn_windowed`](crate::flash_attn_windowed) on the sequences of [`flash_attn_varlen`].
pub fn flash_attn_varlen_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    let packing = Some(Packing::new(seqlens_q, seqlens_k, max_seqlen_q, max_seqlen_k)?);
    let window = [window_size_left, window_size_right];
    Call { scale: softmax_scale, window, slopes: None, softcap: None, packing }.apply(q, k, v)
}

/// [`flash_attn_alibi`](crate::flash_attn_alibi) on the sequences of [`flash_attn_varlen`].
pub fn flash_attn_varlen_alibi(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    let packing = Some(Packing::new(seqlens_q, seqlens_k, max_seqlen_q, max_seqlen_k)?);
    let window = [None, causal.then_some(0)];
    Call { scale: softmax_scale, window, slopes: Some(alibi_slopes.clone()), softcap: None, packing }
        .apply(q, k, v)
}

/// [`flash_attn_alibi_windowed`](crate::flash_attn_alibi_windowed) on the sequences of [`flash_attn_varlen`].
pub fn flash_attn_varlen_alibi_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    let packing = Some(Packing::new(seqlens_q, seqlens_k, max_seqlen_q, max_seqlen_k)?);
    let window = [window_size_left, window_size_right];
    Call { scale: softmax_scale, window, slopes: Some(alibi_slopes.clone()), softcap: None, packing }
        .apply(q, k, v)
}

/// [`flash_attn_alibi_windowed_softcap`](crate::flash_attn_alibi_windowed_softcap) on the sequences of
/// [`flash_attn_varlen`].
pub fn flash_attn_varlen_alibi_windowed_softcap(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: Option<&Tensor>,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    softcap: f32,
) -> Result<Tensor> {
    let packing = Some(Packing::new(seqlens_q, seqlens_k, max_seqlen_q, max_seqlen_k)?);
    let window = [window_size_left, window_size_right];
    Call { scale: softmax_scale, window, slopes: alibi_slopes.cloned(), softcap: Some(softcap), packing }
        .apply(q, k, v)
}

/// Like [`flash_attn_varlen_windowed`], where `k` and `v` are caches of (pages, `page_block_size`, heads,
/// dim). It has no gradients.
///
/// `block_table` has a row for each sequence, of u32 or i32, which lists its pages in order. Entries past its
/// last key are never followed. `seqlens_k` still holds offsets, whose differences are the sequences' numbers
/// of keys.
///
/// `mm_prefix_ranges` must be `None` or empty: no kernel lets a range of tokens see past the window.
pub fn flash_attn_varlen_paged_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    block_table: &Tensor,
    mm_prefix_ranges: Option<&Tensor>,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    page_block_size: usize,
    softcap: Option<f32>,
) -> Result<Tensor> {
    if mm_prefix_ranges.is_some_and(|ranges| ranges.elem_count() > 0) {
        bail!("mm_prefix_ranges is not supported; give None, or use candle-flash-attn for this call");
    }
    if !matches!(k.dims(), &[_, page, _, _] if page == page_block_size) {
        bail!(
            "k has shape {:?}; give it as [pages, page_block_size = {page_block_size}, heads, dim]",
            k.dims()
        );
    }
    let packing =
        Some(Packing::new(seqlens_q, seqlens_k, max_seqlen_q, max_seqlen_k)?.paged(seqlens_k, block_table)?);
    let window = [window_size_left, window_size_right];
    Call { scale: softmax_scale, window, slopes: None, softcap, packing }.apply(q, k, v)
}
