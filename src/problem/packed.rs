//! The sizes of a packed batch, whose lengths only the device knows.

use super::{Options, Problem};

impl Problem {
    pub(crate) fn is_packed(&self) -> bool {
        self.options.sequences.is_some()
    }

    /// Whether the device lists its jobs, as only that knows the lengths.
    pub(crate) fn is_ragged(&self) -> bool {
        self.is_packed() || self.is_on_cache()
    }

    /// The batch entries, or what the offsets of a packed batch mark.
    pub(crate) fn sequences(&self) -> u32 {
        self.options.sequences.map_or(self.batch(), |count| count as u32)
    }

    /// The most queries and keys that a sequence may have.
    pub(crate) fn max_lengths(&self) -> [u32; 2] {
        let stated = |most: Option<usize>, rows| most.map_or(rows, |most| most as u32);
        [stated(self.options.max_len_q, self.len_q()), stated(self.options.max_len_k, self.len_k())]
    }

    /// The queries and keys of a sequence, if they fill the tensors evenly.
    pub(crate) fn mean_lengths(&self) -> [u32; 2] {
        let (sequences, [most_q, most_k]) =
            (self.options.sequences.unwrap_or(1).max(1) as u32, self.max_lengths());
        let keys = if self.is_on_cache() { most_k } else { self.len_k().div_ceil(sequences).min(most_k) };
        [self.len_q().div_ceil(sequences).min(most_q), keys]
    }

    /// A rectangular batch of as many rows, on which the same configs should win. Only choices of speed may
    /// depend on it. Any batch that is not packed is its own, and so is one on a cache.
    pub(crate) fn typical(&self) -> Self {
        if !self.is_packed() || self.is_on_cache() {
            return *self;
        }
        let (mean, mut most, rows) = (self.mean_lengths(), self.max_lengths(), [self.len_q(), self.len_k()]);
        // Queries on caches leave no sequence empty, which bounds the longest whatever is stated.
        if rows[1] / 8 >= rows[0] {
            most[0] = most[0].min(rows[0].saturating_sub(self.sequences()) + 1);
        }
        // The length of the sequence that the average row is in, if one is as long as may be. A bound that is all
        // rows says nothing of them.
        let [len_q, len_k] = [0, 1].map(|axis| {
            let [mean, most, rows] = [mean, most, rows].map(|it| u64::from(it[axis]));
            let weighted = if most < rows { (most * most + (rows - most) * mean) / rows } else { 0 };
            weighted.max(mean * 5 / 4).min(most).max(1) as usize
        });
        let [_, heads, tokens, head_dim] = self.options.shape;
        let options = Options {
            shape: [(tokens / len_q).max(1), heads, len_q, head_dim],
            len_k: Some(len_k),
            sequences: None,
            query_lengths: false,
            key_lengths: false,
            ..self.options
        };
        super::Call::from(options).build().unwrap_or(*self)
    }
}
