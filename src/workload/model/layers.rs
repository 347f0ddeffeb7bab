//! The layers of a model that have the same attention.

use std::fmt;

use serde::Serialize;

use crate::error::{Result, ensure};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Layers {
    pub count: u32,
    pub role: Role,
    pub heads: u32,
    pub heads_kv: u32,
    pub head_dim: u32,
    pub head_dim_v: u32,
    pub reach: Reach,
    pub softcap: Option<f64>,
    pub sinks: bool,
    pub alibi: bool,
    /// Whether each head adds learned values to its scores.
    pub bias: bool,
    /// In training.
    pub dropout: bool,
    /// The rotary and the latent dims of a key in the cache.
    pub latent: Option<[u32; 2]>,
    pub keys: Keys,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    #[default]
    Causal,
    Encoder,
    /// A decoder's queries on an encoder's keys.
    Cross,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reach {
    #[default]
    Full,
    /// In a causal layer, this many keys up to the query's own. In an encoder, so many on each side.
    Window(u32),
    Chunk(u32),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Keys {
    #[default]
    Any,
    UpTo(u32),
    /// As the patches of an image.
    Always(u32),
}

impl Layers {
    /// Heads of K and V that are fewer than the GPUs are repeated on them.
    pub(super) fn sharded(self, gpus: u32) -> Result<Self> {
        let Self { heads, heads_kv, .. } = self;
        ensure!(
            heads.is_multiple_of(gpus) && (heads_kv.is_multiple_of(gpus) || gpus.is_multiple_of(heads_kv)),
            Invalid,
            "{gpus} GPUs cannot share {heads} heads on {heads_kv} of K and V evenly; give another --tp"
        );
        Ok(Self { heads: heads / gpus, heads_kv: heads_kv.div_ceil(gpus), ..self })
    }
}

/// `32 causal layers: 16 heads on 2, head dim 128, a window of 4096`
impl fmt::Display for Layers {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { count, heads, heads_kv, head_dim, head_dim_v, .. } = *self;
        let role = match self.role {
            Role::Causal => "causal",
            Role::Encoder => "encoder",
            Role::Cross => "cross-attention",
        };
        let plural = |count| if count == 1 { "" } else { "s" };
        write!(formatter, "{count} {role} layer{}: {heads} head{}", plural(count), plural(heads))?;
        let words = [
            (heads_kv != heads).then(|| format!(" on {heads_kv}")),
            Some(format!(", head dim {head_dim}")),
            (head_dim_v != head_dim).then(|| format!(" and {head_dim_v} for V")),
            self.latent.map(|[rotary, latent]| format!(", a latent cache of {latent} + {rotary}")),
            match self.reach {
                Reach::Full => None,
                Reach::Window(keys) if self.role == Role::Causal => Some(format!(", a window of {keys}")),
                Reach::Window(keys) => Some(format!(", a window of {keys} on each side")),
                Reach::Chunk(keys) => Some(format!(", chunks of {keys}")),
            },
            self.softcap.map(|cap| format!(", softcap {cap}")),
            self.sinks.then(|| ", sinks".to_owned()),
            self.alibi.then(|| ", ALiBi".to_owned()),
            self.bias.then(|| ", a bias for each head".to_owned()),
            if let Keys::Always(keys) = self.keys { Some(format!(", always {keys} keys")) } else { None },
        ];
        words.into_iter().flatten().try_for_each(|word| formatter.write_str(&word))
    }
}
