//! Calls whose products may be in 8 bits: their setters and their checks.

use super::{DType, Options, Problem, ProblemBuilder};
use crate::error::{Result, ensure};

impl ProblemBuilder {
    /// Q, K and V are E4M3, and stand for their elements times these scales. The builder's dtype is that of the output, of a
    /// float mask and of new keys. Give the tensors to [`Tensors::fp8`](crate::Tensors::fp8).
    ///
    /// On sm_90 the weights are rounded to E4M3 too, which moves an output by about 3%. Such a call has no gradients, returned weights,
    /// latent attention or rotary embedding.
    pub fn fp8(self, q_scale: f32, k_scale: f32, v_scale: f32) -> Self {
        let call = self.allow_lowp_kv(DType::F8E4M3, k_scale, v_scale);
        call.with(|it| (it.fp8_q, it.q_scale) = (true, Some(q_scale.into())))
    }

    /// Like [`k_scales`](Self::k_scales), for 8-bit queries. Those that share a head of K share a scale.
    pub fn q_scales(self) -> Self {
        self.with(|it| it.q_scales = true)
    }

    /// A forward call on 16-bit tensors may round them to E4M3 on the way in, where that is faster. Its output is then
    /// some percent from the exact one, so do not train with it.
    pub fn allow_fp8(self) -> Self {
        self.with(|it| it.allow_fp8 = true)
    }
}

impl Options {
    pub(super) fn check_fp8(&self) -> Result<()> {
        if !self.fp8_q {
            let has_scales = self.q_scales || self.q_scale.is_some_and(|it| it != 1.0);
            ensure!(
                !has_scales,
                Invalid,
                "Q is {}, and only an 8-bit one has a scale; make it fp8, or give none",
                self.dtype
            );
            return Ok(());
        }
        ensure!(
            self.kv_dtype == Some(DType::F8E4M3),
            Invalid,
            "Q is e4m3 and K and V are not; make them that too"
        );
        ensure!(
            self.weights.is_none() && !self.q_latent && self.rotary.is_none(),
            Unsupported,
            "an 8-bit Q takes no returned weights, latent attention or rotary embedding; give Q in 16 bits"
        );
        Ok(())
    }

    /// Whether rounding the inputs is allowed, and of use at some size. K loses its mean, which only a softmax that
    /// follows at once does not notice, and the mean and the scales must not read rows that are hidden.
    pub(super) fn may_quantise(&self) -> bool {
        let is_plain_softmax =
            self.softcap.is_none() && self.score.is_none() && !self.max_scores && self.weights.is_none();
        let is_masked = self.mask.is_some() || self.keep.is_some() || self.block_mask.is_some();
        let uses_all_rows = self.sequences.is_none() && !self.has_cache() && !self.key_lengths && !is_masked;
        let has_usual_scale = self.scale.is_none_or(|it| (1e-6..1e6).contains(&*it));
        let is_inference = !self.backward && !self.invariant && *self.dropout == 0.0;
        self.allow_fp8
            && self.dtype.is_half()
            && self.kv_dtype.is_none()
            && is_plain_softmax
            && uses_all_rows
            && is_inference
            && has_usual_scale
    }
}

impl Problem {
    /// Whether Q, K and V are all 8-bit.
    pub(crate) fn is_fp8(&self) -> bool {
        self.options.fp8_q
    }

    pub(crate) fn may_have_fp8_weights(&self) -> bool {
        self.options.fp8_q || self.options.allow_fp8
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plain() -> ProblemBuilder {
        Problem::builder(DType::Bf16, [2, 8, 100, 64])
    }

    #[test]
    fn refusals_name_the_cause() {
        let fp8 = || plain().fp8(1.0, 1.0, 1.0);
        for (builder, words) in [
            (plain().q_scales(), "only an 8-bit one has a scale"),
            (fp8().allow_lowp_kv(DType::F8E5M2, 1.0, 1.0), "K and V are not"),
            (fp8().backward(), "no gradients"),
            (fp8().cache().latent(), "give Q in 16 bits"),
            (fp8().invariant(), "takes no 8-bit"),
            (plain().fp8(f32::NAN, 1.0, 1.0), "q_scale is NaN"),
        ] {
            let error = builder.build().unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
    }

    #[test]
    fn the_scales_join_the_scale_and_read_back() {
        for builder in [plain(), plain().cache()] {
            let problem = builder.fp8(0.5, 4.0, 3.0).q_scales().build().unwrap();
            assert_eq!(
                (problem.scale, problem.q.dtype, problem.out.dtype),
                (0.25, DType::F8E4M3, DType::Bf16)
            );
            assert_eq!(problem.to_string().parse::<Problem>().unwrap(), problem);
        }
    }

    #[test]
    fn allowing_fp8_changes_no_call_that_could_not_use_it() {
        let hiding = [plain().key_lengths(), plain().mask(DType::Bool)];
        for builder in
            [plain().backward(), plain().softcap(9.0), plain().invariant()].into_iter().chain(hiding)
        {
            assert_eq!(builder.clone().allow_fp8().build().unwrap(), builder.build().unwrap());
        }
    }
}
