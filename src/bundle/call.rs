//! Any problem as one line of TOML, strides and all: what `bundle --call` takes. A workload cannot say
//! everything that is compiled into a kernel.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    error::{Result, error, suggestion},
    problem::{Causal, Layout, Operand, Problem, Weights, usual_scale},
};

const OPERANDS: [(&str, Operand); Operand::COUNT] = [
    ("q", Operand::Q),
    ("k", Operand::K),
    ("v", Operand::V),
    ("out", Operand::Out),
    ("mask", Operand::Mask),
    ("weights", Operand::Weights),
    ("out_grad", Operand::OutGrad),
    ("weights_grad", Operand::WeightsGrad),
    ("q_grad", Operand::QGrad),
    ("k_grad", Operand::KGrad),
    ("v_grad", Operand::VGrad),
    ("mask_grad", Operand::MaskGrad),
];
const CORNERS: [(&str, Causal); 2] = [("top-left", Causal::TopLeft), ("bottom-right", Causal::BottomRight)];
const WEIGHTS: [(&str, Weights); 2] = [("per-head", Weights::PerHead), ("averaged", Weights::Averaged)];

/// The calls of a [`ProblemBuilder`](crate::ProblemBuilder), less those that change nothing.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Call {
    dtype: String,
    shape: [usize; 4],
    heads_k: Option<usize>,
    heads_v: Option<usize>,
    len_k: Option<usize>,
    head_dim_v: Option<usize>,
    kv_dtype: Option<String>,
    v_scale: Option<f32>,
    scale: Option<f32>,
    softcap: Option<f32>,
    dropout: Option<f32>,
    causal: Option<String>,
    window: Option<[usize; 2]>,
    key_lengths: Option<bool>,
    mask: Option<String>,
    weights: Option<String>,
    backward: Option<bool>,
    deterministic: Option<bool>,
    mask_grad: Option<[usize; 4]>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    strides: BTreeMap<String, [usize; 4]>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    alignment: BTreeMap<String, usize>,
}

/// A prepared mask is spelled as a plain one, whose kernels include its own. The text has no `'`.
pub fn spell(problem: &Problem) -> String {
    let mut text = String::new();
    let written = Call::of(problem).serialize(toml::ser::ValueSerializer::new(&mut text));
    written.expect("TOML has all of these types");
    text
}

pub fn parse(text: &str) -> Result<Problem> {
    let call = toml::de::ValueDeserializer::parse(text.trim()).and_then(Call::deserialize);
    let unreadable = |cause: toml::de::Error| {
        error!(Invalid, "cannot read the call `{text}`: {}", crate::files::toml_complaint(&cause))
    };
    call.map_err(unreadable)?.problem()
}

/// The call that has to come before a backward one.
pub fn forward_of(problem: &Problem) -> Result<Problem> {
    let mut call = Call { backward: None, deterministic: None, mask_grad: None, ..Call::of(problem) };
    call.strides.retain(|operand, _| !operand.ends_with("_grad"));
    call.problem()
}

impl Call {
    fn of(problem: &Problem) -> Self {
        fn unless<T: PartialEq>(value: T, default: T) -> Option<T> {
            (value != default).then_some(value)
        }
        let sizes = |layout: &Layout| layout.sizes.map(|size| size as usize);
        let Problem { q, k, v, mask, rules, backward, .. } = problem;
        let [_, heads, len_q, head_dim] = sizes(q);
        let weights = problem.weights.or(backward.and_then(|it| it.weights_grad));
        let weights =
            weights.map(|it| if it.sizes[1] == q.sizes[1] { Weights::PerHead } else { Weights::Averaged });
        let (mut strides, mut alignment) = (BTreeMap::new(), BTreeMap::new());
        for (name, layout) in OPERANDS.iter().filter_map(|&(name, it)| Some((name, problem.layout(it)?))) {
            let usual = Layout::new(layout.dtype, layout.sizes, Layout::contiguous_strides(layout.sizes), 16);
            strides.extend(
                unless(layout.strides, usual.strides).map(|it| (name.into(), it.map(|it| it as usize))),
            );
            alignment.extend(unless(layout.alignment, usual.alignment).map(|it| (name.into(), it as usize)));
        }
        Self {
            dtype: q.dtype.to_string(),
            shape: sizes(q),
            heads_k: unless(sizes(k)[1], heads),
            heads_v: unless(sizes(v)[1], heads),
            len_k: unless(sizes(k)[2], len_q),
            head_dim_v: unless(sizes(v)[3], head_dim),
            kv_dtype: unless(k.dtype, q.dtype).map(|dtype| dtype.to_string()),
            v_scale: unless(problem.v_scale, 1.0),
            scale: unless(problem.scale, usual_scale(head_dim)),
            softcap: problem.softcap,
            dropout: unless(problem.dropout, 0.0),
            causal: name_of(rules.causal, &CORNERS),
            window: rules.window.map(|(before, after)| [before as usize, after as usize]),
            key_lengths: unless(rules.key_lengths, false),
            mask: mask.map(|mask| mask.dtype.to_string()),
            weights: name_of(weights, &WEIGHTS),
            backward: backward.map(|_| true),
            deterministic: backward.and_then(|it| unless(it.deterministic, false)),
            mask_grad: backward.and_then(|it| it.mask_grad.as_ref().map(sizes)),
            strides,
            alignment,
        }
    }

    fn problem(&self) -> Result<Problem> {
        let [_, heads, len_q, head_dim] = self.shape;
        let mut builder = Problem::builder(self.dtype.parse()?, self.shape)
            .heads_k_and_v(self.heads_k.unwrap_or(heads), self.heads_v.unwrap_or(heads))
            .len_k(self.len_k.unwrap_or(len_q))
            .head_dim_v(self.head_dim_v.unwrap_or(head_dim))
            .scale(self.scale.unwrap_or(usual_scale(head_dim)))
            .dropout(self.dropout.unwrap_or(0.0));
        if let Some(dtype) = &self.kv_dtype {
            builder = builder.allow_lowp_kv(dtype.parse()?, 1.0, self.v_scale.unwrap_or(1.0));
        }
        if let Some(cap) = self.softcap {
            builder = builder.softcap(cap);
        }
        if let Some(corner) = &self.causal {
            builder = builder.causal(named(corner, &CORNERS)?);
        }
        if let Some([before, after]) = self.window {
            builder = builder.window(before, after);
        }
        if self.key_lengths == Some(true) {
            builder = builder.key_lengths();
        }
        if let Some(dtype) = &self.mask {
            builder = builder.mask(dtype.parse()?);
        }
        if let Some(weights) = &self.weights {
            builder = builder.weights(named(weights, &WEIGHTS)?);
        }
        if self.backward == Some(true) {
            builder = builder.backward();
        }
        if self.deterministic == Some(true) {
            builder = builder.deterministic();
        }
        if let Some(shape) = self.mask_grad {
            builder = builder.mask_grad(shape);
        }
        for (operand, &strides) in &self.strides {
            builder = builder.strides(named(operand, &OPERANDS)?, strides);
        }
        for (operand, &bytes) in &self.alignment {
            builder = builder.alignment(named(operand, &OPERANDS)?, bytes);
        }
        builder.build()
    }
}

fn name_of<T: Copy + PartialEq>(value: Option<T>, table: &[(&str, T)]) -> Option<String> {
    table.iter().find(|&&(_, known)| Some(known) == value).map(|&(name, _)| name.to_owned())
}

fn named<T: Copy>(name: &str, table: &[(&str, T)]) -> Result<T> {
    table.iter().find(|&&(known, _)| known == name).map(|&(_, value)| value).ok_or_else(|| {
        let known: Vec<_> = table.iter().map(|&(known, _)| known).collect();
        error!(Invalid, "the call has `{name}`; {}", suggestion(name, &known))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::problem::DType;

    #[test]
    fn every_part_of_a_problem_reads_back() {
        let plain = Problem::builder(DType::Bf16, [2, 6, 5, 8]);
        assert_eq!(spell(&plain.build().unwrap()), r#"{ dtype = "bf16", shape = [2, 6, 5, 8] }"#);
        let odd = plain.heads_k_and_v(2, 3).len_k(7).head_dim_v(4).scale(-0.3).softcap(1e30).dropout(0.1);
        let odd = odd.causal(Causal::BottomRight).window(3, 1).key_lengths().weights(Weights::Averaged);
        let odd = odd.mask(DType::F32).strides(Operand::Mask, [0, 0, 9, 1]).alignment(Operand::V, 2);
        let backward = odd.clone().backward().deterministic().mask_grad([1, 1, 5, 7]);
        let backward = backward.strides(Operand::OutGrad, [0; 4]);
        for builder in [&odd, &backward, &odd.clone().allow_lowp_kv(DType::F8E5M2, 0.7, 3.0)] {
            let problem = builder.build().unwrap();
            assert_eq!(parse(&spell(&problem)).unwrap(), problem);
            assert!(!spell(&problem).contains(['\'', '\n']));
        }
        assert_eq!(forward_of(&backward.build().unwrap()).unwrap(), odd.build().unwrap());
    }

    #[test]
    fn mistakes_are_named() {
        for (rest, words) in [
            ("casual = 'top-left'", "did you mean `causal`"),
            ("causal = 'top-lift'", "did you mean `top-left`"),
            ("strides = { ou = [0, 0, 0, 0] }", "did you mean `out`"),
            ("heads_k = 4", "K has 4"),
            ("len_k = -1", "cannot read the call"),
            ("len_k = 9223372036854775807", "within 2^29"),
        ] {
            let refusal = parse(&format!("{{ dtype = 'bf16', shape = [2, 6, 5, 8], {rest} }}")).unwrap_err();
            assert!(refusal.to_string().contains(words), "{refusal}");
        }
    }
}
