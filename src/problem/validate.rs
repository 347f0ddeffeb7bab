//! From a [`Call`] to a [`Problem`]: the checks, and one spelling for calls that mean the same.

use std::collections::BTreeSet;

use super::{Axis, BatchAxes, Call, Causal, DType, Layout, Operand, Options, Problem, Rules, Use};
use crate::error::{Result, ensure, error};

/// Kernels index rows, keys and tiles with 32-bit integers, and add a few of them.
pub(super) const MAX_COUNT: usize = 1 << 29;
pub(super) const MAX_HEAD_DIM: usize = 1024;
/// TMA's limit for a stride, and more than any GPU's memory.
pub(super) const MAX_SPAN_BYTES: u64 = 1 << 40;

impl Call {
    pub fn build(&self) -> Result<Problem> {
        self.options.check_sizes()?;
        self.options.check_packing()?;
        self.options.check_cache()?;
        self.options.check_dtypes()?;
        self.options.check_fp8()?;
        self.options.check_numbers()?;
        self.options.check_rules()?;
        self.options.check_invariance()?;
        let options = self.options.normalised();
        let functions = options.functions()?;
        let mask = self.layout(Operand::Mask, &options)?;
        options.check_gradients(mask.and_then(|it| it.nested))?;
        let placed = self.strides.keys().chain(self.alignment.keys()).chain(self.batch_axes.keys());
        for operand in placed {
            let is_strided = operand.spec().is_strided;
            ensure!(is_strided, Invalid, "{operand:?} is always contiguous; give it no strides or alignment");
        }
        let mut layouts = [None; Operand::COUNT];
        for operand in Operand::ALL {
            layouts[operand as usize] = self.layout(operand, &options)?;
        }
        let always = |operand: Operand| layouts[operand as usize].expect("every call has it");
        Ok(Problem {
            options,
            q: always(Operand::Q),
            k: always(Operand::K),
            v: always(Operand::V),
            out: always(Operand::Out),
            mask: mask.or_else(|| options.mask_of_functions(functions?, &layouts)),
            functions,
            rules: Rules::of(&options),
            scale: options.scale(),
            layouts,
            clamps_lengths: false,
        })
    }

    fn layout(&self, operand: Operand, options: &Options) -> Result<Option<Layout>> {
        let spec = operand.spec();
        let (access @ (Use::Read | Use::Write), Some(dtype)) =
            (spec.use_in(options), spec.element.dtype(options))
        else {
            return Ok(None);
        };
        let shape = operand.shape(options);
        let sizes = shape.map(|size| size as u32);
        let contiguous = operand.usual_strides(options);
        if !spec.is_strided {
            return Ok(Some(Layout::new(dtype, sizes, contiguous, spec.alignment)));
        }
        let strides = self.strides.get(&operand).map_or(contiguous, |it| it.map(|stride| stride as u64));
        let alignment = 1 << (self.alignment.get(&operand).unwrap_or(&0) | 16).trailing_zeros();
        ensure!(
            alignment >= dtype.bytes(),
            Invalid,
            "{operand:?} is aligned to {alignment} bytes; {dtype} elements need {}",
            dtype.bytes()
        );
        let mut layout = Layout::new(dtype, sizes, strides, alignment);
        if let Some(axes) = self.batch_axes.get(&operand) {
            ensure!(
                !options.cache && !spec.is_of_functions,
                Unsupported,
                "{operand:?} has batch axes; on a cache and for functions, give it one stride"
            );
            layout = layout.with_batch(checked_batch_axes(operand, shape[0], axes)?);
        }
        ensure!(
            layout.span_bytes() < MAX_SPAN_BYTES,
            Unsupported,
            "{operand:?} of shape {shape:?} and strides {strides:?} spans 1 TiB or more; check the strides"
        );
        ensure!(
            !spec.is_of_functions || layout.byte_strides()[3] >> 32 == 0,
            Unsupported,
            "{operand:?} has a last stride of 4 GiB or more; make it contiguous"
        );
        ensure!(
            access == Use::Read && !spec.is_appended_to(options) || !layout.may_overlap_itself(),
            Invalid,
            "{operand:?} of shape {shape:?} overlaps itself with strides {:?}; give each element its own address",
            layout.strides
        );
        Ok(Some(layout))
    }
}

fn checked_batch_axes(operand: Operand, entries: usize, axes: &[[usize; 2]]) -> Result<BatchAxes> {
    ensure!(
        axes.iter().fold(1, |product, axis| axis[0].saturating_mul(product)) == entries,
        Invalid,
        "{operand:?} has {entries} batch entries and the batch axes {axes:?}; make their sizes multiply to that"
    );
    let inner_first = axes.iter().rev().map(|&[size, stride]| (size as u32, stride as u64));
    (if entries == 0 { Some(BatchAxes::flat(0, 0)) } else { BatchAxes::of(inner_first) }).ok_or_else(|| {
        error!(
            Unsupported,
            "{operand:?} has the batch axes {axes:?}, and the most is {}; make a call for each index of the first",
            BatchAxes::MOST
        )
    })
}

impl Options {
    /// With that of fp8 keys.
    fn scale(&self) -> f32 {
        let k_scale = self.kv_dtype.and(self.k_scale).map_or(1.0, f32::from);
        self.scale_of_queries() * k_scale
    }

    fn scale_of_queries(&self) -> f32 {
        self.scale.map_or(self.usual_scale(), f32::from) * self.q_scale.map_or(1.0, f32::from)
    }

    fn usual_scale(&self) -> f32 {
        let dims = self.shape[3] + if self.q_latent { Axis::ValueDim.size(self) } else { 0 };
        (dims.max(1) as f64).sqrt().recip() as f32
    }

    /// Without what equals its default or has no effect.
    fn normalised(&self) -> Self {
        let [_, heads, len_q, head_dim] = self.shape;
        let window = self.window.map(|sides| sides.map(|keys| keys.min(MAX_COUNT)));
        let window = window
            .filter(|&[before, after]| before < MAX_COUNT || after < MAX_COUNT && self.causal.is_none());
        let has_diagonal =
            self.causal.is_none() && (window.is_some() || self.chunk.is_some() || self.alibi_slopes);
        let unless = |size: Option<usize>, default| size.filter(|&size| size != default);
        let cache = self.has_cache();
        // New keys are divided by their own scale.
        let k_scale = self.kv_dtype.and(self.k_scale).filter(|&scale| cache && scale != 1.0);
        let scale = if cache { self.scale_of_queries() } else { self.scale() };
        Self {
            heads_k: unless(self.heads_k, heads),
            heads_v: unless(self.heads_v, heads),
            len_k: unless(self.len_k, len_q),
            head_dim_v: unless(self.head_dim_v, head_dim),
            // On a cache, stating it tells a padded batch with a prompt from one of single steps.
            max_len_q: self
                .sequences
                .and(self.max_len_q)
                .filter(|&most| cache || most < len_q)
                .map(|most| most.min(len_q)),
            max_len_k: self
                .max_len_k
                .filter(|&most| (cache || self.sequences.is_some()) && most < self.len_k.unwrap_or(len_q)),
            cache,
            rotary_dtype: self.rotary.and(self.rotary_dtype).filter(|&dtype| dtype != self.dtype),
            q_scale: None,
            allow_fp8: self.may_quantise(),
            k_scale,
            v_scale: self.kv_dtype.and(self.v_scale).filter(|&scale| scale != 1.0),
            scale: (scale != self.usual_scale()).then_some(scale.into()),
            diagonal: self.diagonal.filter(|&corner| has_diagonal && corner != Causal::TopLeft),
            window,
            chunk: self.chunk.map(|keys| keys.min(MAX_COUNT)),
            mask_prepared: self.mask_prepared && self.mask.is_some(),
            deterministic: (self.deterministic || self.invariant) && self.backward,
            mask_grad: self.mask_grad.filter(|_| self.backward),
            table_grads: BTreeSet::from_iter(self.table_grads.iter().copied().filter(|_| self.backward))
                .into_iter()
                .collect(),
            block_mask: self.block_mask.map(|sizes| sizes.map(|size| size.min(MAX_COUNT))),
            listed_blocks: self.block_mask.and(unless(self.listed_blocks, Axis::KeyBlocks.size(self))),
            ..*self
        }
    }

    fn check_sizes(&self) -> Result<()> {
        let [batch, heads, len_q, head_dim] = self.shape;
        let ([_, heads_v, _, head_dim_v], len_k) = (Operand::V.shape(self), Axis::Keys.size(self));
        for (name, count) in [("batch", batch), ("heads", heads), ("len_q", len_q), ("len_k", len_k)] {
            ensure!(
                count <= MAX_COUNT,
                Unsupported,
                "{name} is {count}; split the call to keep it within 2^29"
            );
        }
        for (name, dim) in [("head_dim", head_dim), ("head_dim_v", head_dim_v)] {
            ensure!(dim <= MAX_HEAD_DIM, Unsupported, "{name} is {dim}; the most is {MAX_HEAD_DIM}");
        }
        ensure!(
            (batch * heads).saturating_mul(len_q.div_ceil(16).max(1)) <= MAX_COUNT,
            Unsupported,
            "batch {batch} × heads {heads} × len_q {len_q} is more than 2^29 tiles of 16 rows; split the batch"
        );
        for (name, shared) in [("K", Axis::KeyHeads.size(self)), ("V", heads_v)] {
            ensure!(
                heads.is_multiple_of(shared) && shared <= MAX_COUNT,
                Invalid,
                "Q has {heads} heads and {name} has {shared}; {name}'s count must divide Q's"
            );
        }
        Ok(())
    }

    fn check_packing(&self) -> Result<()> {
        let Some(sequences) = self.sequences else {
            ensure!(
                !self.query_lengths,
                Invalid,
                "only a packed batch has query lengths; give its offsets too"
            );
            return Ok(());
        };
        let [batch, heads, ..] = self.shape;
        ensure!(batch == 1, Invalid, "a packed batch has {batch} batch entries; put all sequences into one");
        ensure!(
            sequences.saturating_mul(heads.max(1)) <= MAX_COUNT,
            Unsupported,
            "{sequences} sequences × heads {heads} is more than 2^29; split the batch"
        );
        ensure!(
            self.mask.is_none() && self.weights.is_none(),
            Unsupported,
            "a packed batch takes no mask tensor and returns no weights; for those, pad it to a rectangular one"
        );
        Ok(())
    }

    fn check_dtypes(&self) -> Result<()> {
        let dtype = self.dtype;
        ensure!(
            dtype.is_half() || dtype == DType::F32,
            Invalid,
            "Q is {dtype}; use fp16, bf16 or fp32, and for an 8-bit Q that of the output, with `fp8`"
        );
        if let Some(kv_dtype) = self.kv_dtype {
            ensure!(
                kv_dtype.is_fp8() && dtype.is_half(),
                Invalid,
                "K and V are {kv_dtype} under a Q of {dtype}; allow_lowp_kv takes e4m3 or e5m2 under fp16 or bf16"
            );
        }
        ensure!(
            self.kv_dtype.is_some() || !(self.k_scales || self.v_scales),
            Invalid,
            "K and V are {dtype}, and only 8-bit ones have tensors of scales; give them an 8-bit kv_dtype (allow_lowp_kv), or no scales"
        );
        if let Some(mask) = self.mask {
            ensure!(
                [DType::Bool, DType::F32, dtype].contains(&mask),
                Invalid,
                "the mask is {mask} and Q is {dtype}; make the mask bool, fp32 or {dtype}"
            );
        }
        Ok(())
    }

    fn check_numbers(&self) -> Result<()> {
        let v_scale = self.kv_dtype.and(self.v_scale);
        for (name, value) in [
            ("scale", self.scale),
            ("q_scale", self.q_scale),
            ("k_scale", Some(self.scale().into())),
            ("v_scale", v_scale),
        ] {
            let value = value.unwrap_or_default();
            ensure!(value.is_finite(), Invalid, "{name} is {value}; give a finite number");
        }
        if let Some(cap) = self.softcap {
            ensure!(cap.is_normal() && *cap > 0.0, Invalid, "softcap is {cap}; give a finite number above 0");
        }
        let rate = *self.dropout;
        ensure!((0.0..=1.0).contains(&rate), Invalid, "the dropout rate is {rate}; give one from 0 to 1");
        Ok(())
    }

    fn check_rules(&self) -> Result<()> {
        ensure!(self.chunk != Some(0), Invalid, "chunk is 0; give 1 or more keys");
        if let Some((causal, diagonal)) = self.causal.zip(self.diagonal) {
            ensure!(
                causal == diagonal,
                Invalid,
                "`causal` and `diagonal` start from opposite corners; give one corner"
            );
        }
        Ok(())
    }

    fn check_invariance(&self) -> Result<()> {
        let has_functions = self.score.is_some() || self.has_keep();
        let obstacles = [
            (!self.dtype.is_half(), "fp32", "use fp16 or bf16"),
            (self.kv_dtype.is_some(), "8-bit keys and values", "keep them in 16 bits"),
            (self.mask.is_some(), "mask tensor", "give causality, a window, key lengths or a packed batch"),
            (has_functions, "score or mask function", "give causality, a window, a softcap or ALiBi"),
            (*self.dropout > 0.0, "dropout", "give a rate of 0"),
            (self.q_latent, "latent attention", "expand its keys and values"),
        ];
        match obstacles.into_iter().find(|(applies, ..)| self.invariant && *applies) {
            Some((_, what, remedy)) => Err(error!(
                Unsupported,
                "an invariant call takes no {what}; {remedy}, or do without invariance"
            )),
            None => Ok(()),
        }
    }

    fn check_gradients(&self, mask_axes: Option<BatchAxes>) -> Result<()> {
        if let Some(kv_dtype) = self.kv_dtype {
            ensure!(
                !self.backward,
                Unsupported,
                "K and V are {kv_dtype}, which has no gradients; convert them to {}",
                self.dtype
            );
        }
        let Some(shape) = self.mask_grad else { return Ok(()) };
        let is_float = self.mask.is_some_and(|dtype| dtype != DType::Bool);
        ensure!(is_float, Invalid, "only a float mask has a gradient; declare one");
        let scores = Operand::Mask.shape(self);
        let follows_mask = mask_axes.is_some_and(|axes| axes.distinct().entries() as usize == shape[0]);
        ensure!(
            (usize::from(follows_mask)..4).all(|axis| shape[axis] == 1 || shape[axis] == scores[axis]),
            Invalid,
            "the mask's gradient has shape {shape:?} and the scores {scores:?}; make each size equal, or 1"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        error::ErrorKind::{self, Invalid, Unsupported},
        problem::ProblemBuilder,
    };

    fn plain() -> ProblemBuilder {
        Problem::builder(DType::Bf16, [2, 8, 100, 64])
    }

    #[test]
    fn an_invariant_backward_is_deterministic() {
        assert!(plain().invariant().backward().build().unwrap().options.deterministic);
    }

    #[test]
    fn refusals_name_the_value() {
        let sixteen = || Problem::builder(DType::Bf16, [16, 1, 1, 64]);
        let cases: &[(ProblemBuilder, ErrorKind, &str)] = &[
            (Problem::builder(DType::Bf16, [65536, 65536, 0, 64]).backward(), Unsupported, "split the batch"),
            (plain().heads_kv(3), Invalid, "Q has 8 heads and K has 3"),
            (plain().heads_k_and_v(2, 0), Invalid, "V has 0"),
            (plain().head_dim_v(1025), Unsupported, "head_dim_v is 1025"),
            (plain().len_k(usize::MAX), Unsupported, "len_k is"),
            (plain().scale(f32::NAN), Invalid, "scale is NaN"),
            (Problem::builder(DType::F32, [1; 4]).invariant(), Unsupported, "takes no fp32"),
            (plain().invariant().mask(DType::Bool), Unsupported, "takes no mask tensor"),
            (plain().invariant().dropout(0.1), Unsupported, "takes no dropout"),
            (plain().invariant().cache().latent(), Unsupported, "takes no latent"),
            (plain().invariant().allow_lowp_kv(DType::F8E4M3, 1.0, 1.0), Unsupported, "takes no 8-bit"),
            (plain().softcap(0.0), Invalid, "softcap is 0"),
            (plain().mask(DType::F16), Invalid, "the mask is fp16"),
            (plain().allow_lowp_kv(DType::F16, 1.0, 1.0), Invalid, "K and V are fp16"),
            (plain().strides(Operand::Out, [0, 6400, 64, 1]), Invalid, "overlaps itself"),
            (plain().strides(Operand::K, [usize::MAX, 0, 64, 1]), Unsupported, "K of shape"),
            (plain().causal(Causal::TopLeft).diagonal(Causal::BottomRight), Invalid, "give one corner"),
            (plain().chunk(0), Invalid, "chunk is 0"),
            (plain().packed(3), Invalid, "a packed batch has 2 batch entries"),
            (plain().query_lengths(), Invalid, "only a packed batch"),
            (Problem::builder(DType::Bf16, [1, 8, 9, 64]).packed(usize::MAX), Unsupported, "split the batch"),
            (
                Problem::builder(DType::Bf16, [1, 8, 9, 64]).packed(2).mask(DType::Bool),
                Unsupported,
                "no mask",
            ),
            (plain().v_scales(), Invalid, "only 8-bit ones"),
            (plain().dropout(1.5), Invalid, "rate is 1.5"),
            (plain().dropout(f32::NAN), Invalid, "rate is NaN"),
            (plain().backward().strides(Operand::KGrad, [0, 6400, 64, 1]), Invalid, "KGrad of shape"),
            (plain().backward().allow_lowp_kv(DType::F8E4M3, 1.0, 1.0), Unsupported, "has no gradients"),
            (plain().backward().mask(DType::Bool).mask_grad([1; 4]), Invalid, "only a float mask"),
            (plain().backward().mask(DType::F32).mask_grad([1, 4, 1, 1]), Invalid, "shape [1, 4, 1, 1]"),
            (plain().batch_axes(Operand::K, &[[2, 0], [2, 8]]), Invalid, "K has 2 batch entries"),
            (
                sixteen().batch_axes(Operand::K, &[[2, 0], [2, 8], [2, 0], [2, 8]]),
                Unsupported,
                "the most is 3",
            ),
            (sixteen().batch_axes(Operand::Out, &[[4, 0], [4, 64]]), Invalid, "overlaps itself"),
            (sixteen().batch_axes(Operand::K, &[[4, usize::MAX], [4, 0]]), Unsupported, "K of shape"),
            (sixteen().batch_axes(Operand::Lse, &[[4, 1], [4, 4]]), Invalid, "Lse is always contiguous"),
            (
                sixteen()
                    .mask(DType::F32)
                    .batch_axes(Operand::Mask, &[[2, 0], [8, 1]])
                    .backward()
                    .mask_grad([2, 1, 1, 1]),
                Invalid,
                "shape [2, 1, 1, 1]",
            ),
            (plain().alignment(Operand::V, 1), Invalid, "V is aligned to 1 bytes"),
            (plain().strides(Operand::Lse, [0, 0, 2, 1]), Invalid, "Lse is always contiguous"),
        ];
        for (builder, kind, words) in cases {
            let error = builder.build().unwrap_err();
            assert!(error.kind() == *kind && error.to_string().contains(words), "{error:?}");
        }
    }

    #[test]
    fn the_default_scale_uses_the_head_dim_of_q() {
        assert_eq!(plain().head_dim_v(256).build().unwrap().scale, 0.125);
    }

    #[test]
    fn an_address_gives_its_alignment() {
        assert_eq!(plain().alignment(Operand::Q, 0x7f00_0004).build().unwrap().q.alignment, 4);
        assert_eq!(plain().alignment(Operand::Q, 0).build().unwrap().q.alignment, 16);
    }
}
