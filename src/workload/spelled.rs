//! A workload in a file: the keys of its outline, less those at their default, or else an exact `call`.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Causality, Lengths, Mask, Outline, Packing, Workload, switches::switches};
use crate::{
    error::{Error, Result, ensure, error},
    problem::{Call, DType},
};

macro_rules! declare_spelled {
    ($($(#[$help:meta])* $switch:ident as $spelling:ident: $set:expr, $is_on:expr;)*) => {
        #[derive(Default, PartialEq, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct Spelled {
            #[serde(skip_serializing_if = "Option::is_none")]
            call: Option<Box<Call>>,
            #[serde(skip_serializing_if = "Option::is_none")]
            batch: Option<u32>,
            #[serde(skip_serializing_if = "Option::is_none")]
            tokens: Option<u32>,
            #[serde(skip_serializing_if = "Option::is_none")]
            tokens_k: Option<u32>,
            #[serde(skip_serializing_if = "Option::is_none")]
            heads: Option<u32>,
            #[serde(skip_serializing_if = "Option::is_none")]
            heads_kv: Option<u32>,
            #[serde(skip_serializing_if = "Option::is_none")]
            len_q: Option<u32>,
            #[serde(skip_serializing_if = "Option::is_none")]
            len_k: Option<u32>,
            #[serde(skip_serializing_if = "Option::is_none")]
            head_dim: Option<u32>,
            #[serde(skip_serializing_if = "Option::is_none")]
            head_dim_v: Option<u32>,
            #[serde(skip_serializing_if = "Option::is_none")]
            dtype: Option<DType>,
            #[serde(skip_serializing_if = "Option::is_none")]
            kv_dtype: Option<DType>,
            #[serde(skip_serializing_if = "Causality::is_none")]
            causal: Causality,
            $(#[serde(skip_serializing_if = "std::ops::Not::not")] $switch: bool,)*
            #[serde(skip_serializing_if = "Mask::is_none")]
            mask: Mask,
            #[serde(skip_serializing_if = "std::ops::Not::not")]
            dropout: bool,
            #[serde(skip_serializing_if = "std::ops::Not::not")]
            backward: bool,
            #[serde(skip_serializing_if = "std::ops::Not::not")]
            deterministic: bool,
            #[serde(skip_serializing_if = "Option::is_none")]
            lengths: Option<Lengths>,
            #[serde(skip_serializing_if = "Option::is_none")]
            page: Option<u32>,
        }

        impl Spelled {
            fn of_switches(outline: &Outline) -> Self {
                Self { $($switch: outline.$switch,)* ..Self::default() }
            }

            fn set_switches(&self, outline: Outline) -> Outline {
                Outline { $($switch: self.$switch,)* ..outline }
            }
        }
    };
}
switches!(declare_spelled);

impl Workload {
    /// Of a file's `call`, `mask` and `tokens_k`. `is_alone` says that it has no other key but `lengths`.
    pub(super) fn of_call(call: &Call, mask: Mask, tokens_k: Option<u32>, is_alone: bool) -> Result<Self> {
        let problem = call.build()?;
        ensure!(
            is_alone
                && mask == Mask { tensor: mask.tensor, ..Mask::default() }
                && (tokens_k.is_none() || problem.is_on_cache()),
            Invalid,
            "a `call` says it all; beside it give only the pattern of its `mask`, its `lengths`, or on a cache `tokens_k`"
        );
        let guessed = Self::exact(&problem, mask.tensor)?;
        let [queries, usual] = guessed.rows();
        let Some(keys) = tokens_k.filter(|&keys| keys != usual) else { return Ok(guessed) };
        let room = u64::from(guessed.batch) * u64::from(guessed.len_k);
        ensure!(
            (1..=room).contains(&keys.into()),
            Invalid,
            "tokens_k is {keys}; give 1 to {room}, the room of the call"
        );
        let packing = guessed.packing.map(|it| Packing { tokens: [queries, keys], ..it });
        let exact = Some(Arc::new(guessed.problem()?.call()));
        Ok(Self { outline: Outline { packing, ..guessed.outline }, exact, listed: None })
    }
}

impl TryFrom<Spelled> for Workload {
    type Error = Error;

    fn try_from(mut spelled: Spelled) -> Result<Self> {
        let lengths = spelled.lengths.take();
        if let Some(call) = spelled.call.take() {
            let (mask, tokens_k) = (spelled.mask, spelled.tokens_k);
            let is_alone = spelled == Spelled { mask, tokens_k, ..Spelled::default() };
            return Self::of_call(&call, mask, tokens_k, is_alone)?.with_lengths(lengths.as_ref());
        }
        let required =
            |name, size: Option<u32>| size.ok_or_else(|| error!(Invalid, "missing field `{name}`"));
        let (batch, heads) = (required("batch", spelled.batch)?, required("heads", spelled.heads)?);
        let (len_q, head_dim) = (required("len_q", spelled.len_q)?, required("head_dim", spelled.head_dim)?);
        let dtype = spelled.dtype.unwrap_or(DType::Bf16);
        let len_k = spelled.len_k.unwrap_or(len_q);
        let packing = match &lengths {
            Some(lengths) => {
                let mut packing =
                    Packing::new(lengths.pattern(), required("tokens", spelled.tokens)?, [len_q, len_k]);
                packing.tokens[1] = spelled.tokens_k.unwrap_or(packing.tokens[1]);
                Packing::check_count(batch)?;
                Some(packing)
            }
            None if spelled.tokens.or(spelled.tokens_k).or(spelled.page).is_none() => None,
            None => {
                return Err(error!(
                    Invalid,
                    "only a packed batch has tokens or a page; give its `lengths` too"
                ));
            }
        };
        let outline = Outline {
            packing,
            page: spelled.page,
            kv_dtype: spelled.kv_dtype.unwrap_or(dtype),
            head_dim_v: spelled.head_dim_v.unwrap_or(head_dim),
            len_k,
            heads_kv: spelled.heads_kv.unwrap_or(heads),
            mask: spelled.mask,
            causal: spelled.causal.0,
            dropout: spelled.dropout,
            backward: spelled.backward,
            deterministic: spelled.backward && spelled.deterministic,
            ..Outline::new(dtype, [batch, heads, len_q, head_dim])
        };
        Self::from(spelled.set_switches(outline)).with_lengths(lengths.as_ref())
    }
}

impl From<Workload> for Spelled {
    fn from(Workload { outline, exact, listed }: Workload) -> Self {
        let unless = |value: u32, default: u32| (value != default).then_some(value);
        let packing = outline.packing;
        let lengths = packing.map(|it| listed.map_or(Lengths::Pattern(it.pattern), Lengths::Listed));
        if let Some(call) = exact {
            let mask = Mask { tensor: outline.mask.tensor, ..Mask::default() };
            // A call on a cache does not tell how many keys are in use.
            let guessed = call.build().ok().and_then(|problem| Packing::of(&problem));
            let tokens_k =
                packing.zip(guessed).and_then(|(own, guessed)| unless(own.tokens[1], guessed.tokens[1]));
            return Self {
                call: Some(Box::new(Call::clone(&call))),
                mask,
                lengths,
                tokens_k,
                ..Self::default()
            };
        }
        let Outline { batch, heads, len_q, head_dim, dtype, kv_dtype, mask, backward, .. } = outline;

        Self {
            batch: Some(batch),
            tokens: packing.map(|it| it.tokens[0]),
            tokens_k: packing.and_then(|Packing { pattern, tokens: [queries, keys] }| {
                unless(keys, Packing::new(pattern, queries, [len_q, outline.len_k]).tokens[1])
            }),
            lengths,
            page: outline.page,
            heads: Some(heads),
            heads_kv: unless(outline.heads_kv, heads),
            len_q: Some(len_q),
            // A suite asks for it beside a page.
            len_k: outline.page.and(Some(outline.len_k)).or(unless(outline.len_k, len_q)),
            head_dim: Some(head_dim),
            head_dim_v: unless(outline.head_dim_v, head_dim),
            dtype: Some(dtype),
            kv_dtype: (kv_dtype != dtype).then_some(kv_dtype),
            causal: Causality(outline.causal),
            mask,
            dropout: outline.dropout,
            backward,
            deterministic: outline.deterministic,
            ..Self::of_switches(&outline)
        }
    }
}
