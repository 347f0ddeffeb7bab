//! Mask rules: each gives a query row an interval of keys.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Options, validate::MAX_COUNT};

/// The corner of the score matrix that the causal diagonal starts from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Causal {
    /// Query `i` sees keys `0..=i`, as with PyTorch's `is_causal`.
    #[serde(alias = "top_left")]
    TopLeft,
    /// The last query sees every key, as when queries continue a cache.
    #[serde(alias = "bottom_right")]
    BottomRight,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Rules {
    pub causal: Option<Causal>,
    /// How many keys before and after its diagonal a query sees.
    pub window: Option<(u32, u32)>,
    /// Whether each batch entry has its own number of keys, read from the device.
    pub key_lengths: bool,
}

impl Rules {
    pub fn of(options: &Options) -> Self {
        let bounded = |keys: usize| keys.min(MAX_COUNT) as u32;
        let window = options.window.map(|[before, after]| (bounded(before), bounded(after)));
        Self { causal: options.causal, window, key_lengths: options.key_lengths }
    }

    pub fn keys_before(&self) -> Option<u32> {
        self.window.map(|(before, _)| before)
    }

    pub fn keys_after(&self) -> Option<u32> {
        if self.causal.is_some() { Some(0) } else { self.window.map(|(_, after)| after) }
    }

    /// The keys that `row` of `len_q` queries sees, out of its batch entry's `keys`.
    pub fn visible(&self, row: u32, len_q: u32, keys: u32) -> Range<u32> {
        let shift = match self.causal {
            Some(Causal::BottomRight) => i64::from(keys) - i64::from(len_q),
            _ => 0,
        };
        let diagonal = i64::from(row) + shift;
        let clamp = |key: i64| key.clamp(0, keys.into()) as u32;
        let start = self.keys_before().map_or(0, |before| clamp(diagonal - i64::from(before)));
        let end = self.keys_after().map_or(keys, |after| clamp(diagonal + i64::from(after) + 1));
        start..end
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn corners_differ_when_the_lengths_do() {
        let from = |corner| Rules { causal: Some(corner), ..Rules::default() };
        assert_eq!(from(Causal::TopLeft).visible(0, 2, 5), 0..1);
        assert_eq!(from(Causal::BottomRight).visible(0, 2, 5), 0..4);
        assert!(from(Causal::BottomRight).visible(2, 5, 2).is_empty());
    }

    #[test]
    fn causality_cuts_a_window_at_the_diagonal() {
        let window = Rules { window: Some((2, 1)), ..Rules::default() };
        assert_eq!(window.visible(4, 9, 9), 2..6);
        assert_eq!(Rules { causal: Some(Causal::TopLeft), ..window }.visible(4, 9, 9), 2..5);
    }
}
