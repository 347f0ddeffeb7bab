//! The calls that programs make for a model's layers: each kind at least once, and the common ones at several sizes.

use super::layers::{Keys, Layers, Reach, Role};
use crate::problem::DType;

/// Of K and V, or of the queries, in one shape. Larger ones take long to check, and have the same winners.
const MOST_ELEMENTS: u32 = 1 << 27;
/// A bias has a number for each head and score.
const LONGEST_BIASED: u32 = 2048;
const USUAL_MAX_LEN: u32 = 32 << 10;
/// In a step of training, or in a full batch of prompts.
const TOKENS: u32 = 16 << 10;

const CAUSAL: &str = "causal = 'bottom-right'";
const FROM_TOP: &str = "causal = 'top-left'";

/// How the model is run. The sizes bound what is tuned, and not what a bundle then serves.
#[derive(Clone, Debug)]
pub struct Usage {
    pub dtype: DType,
    /// Of a paged cache.
    pub kv_dtype: Option<DType>,
    /// If empty, the usual ones.
    pub pages: Vec<u32>,
    pub max_len: Option<u32>,
    pub max_batch: u32,
    pub train: bool,
}

impl Usage {
    pub fn max_len_of(&self, layers: &Layers) -> u32 {
        let longest = match layers.keys {
            Keys::Always(keys) => keys,
            // A program may stretch the model past its positions.
            Keys::UpTo(keys) => self.max_len.unwrap_or(keys.min(USUAL_MAX_LEN)),
            Keys::Any => self.max_len.unwrap_or(USUAL_MAX_LEN),
        };
        if layers.bias { longest.min(LONGEST_BIASED) } else { longest }
    }
}

/// The keys of each `[[problem]]` of a suite.
pub fn tables_of(layers: &Layers, usage: &Usage) -> Vec<String> {
    let longest = usage.max_len_of(layers);
    let mut suite = Suite { layers: *layers, usage, longest, tables: Vec::new() };
    match layers.role {
        _ if layers.bias => suite.add_biased(),
        Role::Causal => {
            suite.add_generation();
            suite.add_paged();
        }
        Role::Encoder => suite.add_encoding(""),
        Role::Cross => suite.add_cross(""),
    }
    if usage.train {
        suite.add_training();
    }
    suite.tables
}

struct Suite<'a> {
    layers: Layers,
    usage: &'a Usage,
    longest: u32,
    tables: Vec<String>,
}

/// Stands for the longest that the model takes.
const MAX: u32 = u32::MAX;

impl Suite<'_> {
    fn add_generation(&mut self) {
        let prompts = [32, 128, 512, 2048, 8192, MAX].map(|length| [1, length, length]);
        self.add(&prompts, CAUSAL, "");
        self.add(&[[8, 128, 128], [4, 320, 320], [8, 1024, 1024], [64, 256, 256]], CAUSAL, "");
        self.add(
            &[[1, 512, 8192], [1, 2048, MAX], [4, 64, 4096], [16, 256, 2048], [32, 24, 1024]],
            CAUSAL,
            "",
        );
        self.add(&[[1, 4, 4096], [1, 16, MAX], [16, 4, 8192], [64, 8, 1024]], CAUSAL, "");
        self.add(&[[32, 2, 512], [4, 6, 2048], [256, 1, 64]], CAUSAL, "");
        for batch in [1, 8, 64, 256] {
            self.add(&[[batch, 1, 512], [batch, 1, 4096], [batch, 1, MAX]], CAUSAL, "");
        }
        // A left-padded batch, a static cache, and both.
        self.add(&[[8, 1, 2048], [8, 512, 512]], CAUSAL, "padding");
        self.add(&[[16, 1, 8192], [4, 4, 2048]], CAUSAL, "key-lengths");
        self.add(&[[8, 4, 2048]], CAUSAL, "key-lengths+padding");
        self.add(&[[128, 256, 256]], &packed(CAUSAL), "");
        self.add_packed_prompts();

        // Programs drop a window while the keys fit in it.
        let full = Layers { reach: Reach::Full, ..self.layers };
        self.add_as(full, |suite| {
            suite.add(&[[1, 512, 512]], CAUSAL, "");
            suite.add_packed_prompts();
        });
        // Under `patch()`, a tensor holds all the rules, and transformers then repeats K and V for each head.
        if !full.sinks && full.softcap.is_none() && !full.alibi {
            let repeated = Layers { heads_kv: full.heads, ..full };
            self.add_as(repeated, |suite| suite.add(&[[4, 2048, 2048]], "", "causal-tensor"));
        }
    }

    fn add_packed_prompts(&mut self) {
        [CAUSAL, FROM_TOP].into_iter().for_each(|corner| self.add(&[[20, 2048, 2048]], &packed(corner), ""));
    }

    fn add_as(&mut self, layers: Layers, add: impl FnOnce(&mut Self)) {
        let own = std::mem::replace(&mut self.layers, layers);
        add(self);
        self.layers = own;
    }

    fn add_paged(&mut self) {
        let (usage, mut cached) = (self.usage, self.layers);
        let mut keys = packed(CAUSAL);
        let mut pages = if usage.pages.is_empty() { vec![16, 256] } else { usage.pages.clone() };
        if let Some([rotary, latent]) = self.layers.latent {
            cached = Layers { heads_kv: 1, head_dim: rotary, head_dim_v: latent, ..self.layers };
            keys += "\nlatent = true";
            pages = if usage.pages.is_empty() { vec![64, 16] } else { pages };
        }
        if let Some(kv_dtype) = usage.kv_dtype {
            keys += &format!("\nkv_dtype = '{kv_dtype}'\nkv_scales = [false, true]");
        }
        let steps = [[1, 1, 4096], [1, 1, MAX], [16, 1, 8192], [256, 1, 2048]];
        let chunks = [[32, 4, 8192], [32, 16, 4096], [4, 48, 128], [16, 512, 8192], [4, 4096, 8192]];
        self.add_as(cached, |suite| {
            for page in pages {
                suite.add(&[&steps[..], &chunks].concat(), &format!("{keys}\npage = {page}"), "");
            }
            // One page for each sequence is a contiguous cache.
            suite.add(&[[16, 1, 4096]], &format!("{keys}\npage = 4096"), "");
        });
    }

    fn add_encoding(&mut self, keys: &str) {
        if let Keys::Always(_) = self.layers.keys {
            return self.add(&[1, 8, 64, 256].map(|batch| [batch, MAX, MAX]), keys, "");
        }
        let batches =
            [[1, 32, 32], [1, 512, 512], [32, 128, 128], [256, 64, 64], [32, 512, 512], [4, MAX, MAX]];
        self.add(&batches, keys, "");
        for mask in ["padding", "key-lengths"] {
            self.add(&[[32, 128, 128], [32, 512, 512]], keys, mask);
        }
        self.add(&[[256, 128, 128], [64, 512, 512]], &packed(keys), "");
    }

    fn add_cross(&mut self, keys: &str) {
        let sizes = [[1, 1, MAX], [32, 1, MAX], [8, 128, MAX]];
        self.add(&sizes, keys, "");
        if !matches!(self.layers.keys, Keys::Always(_)) {
            ["padding", "key-lengths"].into_iter().for_each(|mask| self.add(&sizes[1..], keys, mask));
        }
    }

    /// The bias holds all the rules too, but for causality where nothing is padded.
    fn add_biased(&mut self) {
        let keys = if self.layers.role == Role::Causal { "causal = [false, 'bottom-right']" } else { "" };
        self.add(&[[1, 512, 512], [32, 128, 128], [2, MAX, MAX], [1, 1, 512], [32, 1, 512]], keys, "bias");
    }

    fn add_training(&mut self) {
        let keys = format!("backward = [false, true]\ndropout = {}", self.layers.dropout);
        match self.layers.role {
            _ if self.layers.bias => self.add_trained_bias(),
            Role::Encoder => self.add_encoding(&keys),
            Role::Cross => self.add_cross(&keys),
            Role::Causal => {
                let lengths = [512, 2048, 8192, MAX].map(|length| length.min(self.longest));
                let [from_top, causal] = [FROM_TOP, CAUSAL].map(|corner| format!("{keys}\n{corner}"));
                self.add(&lengths.map(|length| [(TOKENS / length).max(1), length, length]), &from_top, "");
                for mask in ["key-lengths", "padding"] {
                    self.add(&[[8, 2048, 2048]], &from_top, mask);
                }
                self.add(&[[20, 2048, 2048], [4, MAX, MAX]], &packed(&from_top), "");
                self.add(&[[20, 2048, 2048]], &packed(&causal), "");
            }
        }
    }

    /// Short keys cannot spell a mask's gradient.
    fn add_trained_bias(&mut self) {
        let (Layers { heads, head_dim, .. }, dtype, length) =
            (self.layers, self.usage.dtype, self.longest.min(512));
        let dropout = if self.layers.dropout { 0.1 } else { 0.0 };
        let call = format!(
            "dtype = '{dtype}', shape = [8, {heads}, {length}, {head_dim}], mask = '{dtype}', dropout = {dropout:?}, \
             mask_grad = [1, {heads}, {length}, {length}], strides = {{ mask = [0, {}, {length}, 1] }}",
            length * length
        );
        self.tables.extend(
            [false, true]
                .map(|backward| format!("mask = 'bias'\ncall = {{ {call}, backward = {backward} }}")),
        );
    }

    /// Each of the sizes is a batch, its queries and its keys. They shrink to what the model and the usage allow.
    fn add(&mut self, sizes: &[[u32; 3]], keys: &str, mask: &str) {
        let Layers { heads, heads_kv, head_dim, head_dim_v, sinks, alibi, .. } = self.layers;
        let rule = match self.layers.reach {
            Reach::Full => String::new(),
            Reach::Window(width) if self.layers.role == Role::Causal => format!("window:{width}"),
            Reach::Window(side) => format!("window:{side}:{side}"),
            Reach::Chunk(width) => format!("chunk:{width}"),
        };
        let mask = [&rule[..], mask].into_iter().filter(|it| !it.is_empty()).collect::<Vec<_>>().join("+");
        let (dtype, softcap, mask) =
            (self.usage.dtype, self.layers.softcap.is_some(), if mask.is_empty() { "none" } else { &mask });
        for &[batch, len_q, len_k] in sizes {
            let [len_q, len_k] = [len_q, len_k].map(|length| length.min(self.longest));
            let rows = (u64::from(len_k) * u64::from(heads_kv)).max(u64::from(len_q) * u64::from(heads));
            let most = u64::from(MOST_ELEMENTS) / rows.saturating_mul((head_dim + head_dim_v).into()).max(1);
            let batch = u64::from(batch.min(self.usage.max_batch)).min(most).max(1);
            self.tables.push(format!(
                "batch = {batch}\nlen_q = {len_q}\nlen_k = {len_k}\nheads = {heads}\nheads_kv = {heads_kv}\n\
                 head_dim = {head_dim}\nhead_dim_v = {head_dim_v}\ndtype = '{dtype}'\nsoftcap = {softcap}\n\
                 sinks = {sinks}\nalibi = {alibi}\nmask = '{mask}'\n{keys}"
            ));
        }
    }
}

fn packed(keys: &str) -> String {
    format!("{keys}\nlengths = 'spread'")
}
