//! Batches whose sequences have one length.

use candle_core::{Result, Tensor};

use crate::call::Call;

/// `softmax(softmax_scale · Q Kᵀ) V`, for a `q` of (batch, queries, heads, dim), and a `k` and `v` of (batch,
/// keys, their heads, dim). With `causal`, the last query sees every key, and each earlier query one fewer.
pub fn flash_attn(q: &Tensor, k: &Tensor, v: &Tensor, softmax_scale: f32, causal: bool) -> Result<Tensor> {
    flash_attn_windowed(q, k, v, softmax_scale, None, causal.then_some(0))
}

/// Like [`flash_attn`], where a query sees the key on its diagonal, and so many to the left and the right of
/// it. `None` leaves a side open, so `None` and `Some(0)` are causal.
pub fn flash_attn_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    flash_attn_alibi_windowed_softcap(q, k, v, None, softmax_scale, window_size_left, window_size_right, 0.0)
}

/// Like [`flash_attn`], where each score loses its head's slope times its key's distance from the diagonal.
/// `alibi_slopes` has an f32 for each head of `q`.
pub fn flash_attn_alibi(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    flash_attn_alibi_windowed(q, k, v, alibi_slopes, softmax_scale, None, causal.then_some(0))
}

/// [`flash_attn_alibi`] with the window of [`flash_attn_windowed`].
pub fn flash_attn_alibi_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    flash_attn_alibi_windowed_softcap(
        q,
        k,
        v,
        Some(alibi_slopes),
        softmax_scale,
        window_size_left,
        window_size_right,
        0.0,
    )
}

/// Like [`flash_attn_alibi_windowed`], where each scaled score `s` first becomes `softcap · tanh(s /
/// softcap)`. A `softcap` of 0 or less is none.
pub fn flash_attn_alibi_windowed_softcap(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: Option<&Tensor>,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    softcap: f32,
) -> Result<Tensor> {
    let (alibi_slopes, softcap) = (alibi_slopes.cloned(), Some(softcap));
    FlashAttn { softmax_scale, alibi_slopes, window_size_left, window_size_right, softcap }
        .call()
        .apply(q, k, v)
}

/// The arguments of [`flash_attn_alibi_windowed_softcap`], as an operation for [`Tensor::apply_op3`].
///
/// It keeps nothing, so its backward pass first repeats the forward one. Train with the functions.
#[derive(Clone, Debug)]
pub struct FlashAttn {
    /// Multiplies `Q Kᵀ`.
    pub softmax_scale: f32,
    /// An f32 for each head of Q.
    pub alibi_slopes: Option<Tensor>,
    /// How many keys a query sees before its diagonal, if not all.
    pub window_size_left: Option<usize>,
    /// How many it sees after it.
    pub window_size_right: Option<usize>,
    /// The bound of the scaled scores.
    pub softcap: Option<f32>,
}

impl FlashAttn {
    pub(crate) fn call(&self) -> Call {
        Call {
            scale: self.softmax_scale,
            window: [self.window_size_left, self.window_size_right],
            slopes: self.alibi_slopes.clone(),
            softcap: self.softcap,
            packing: None,
        }
    }
}
