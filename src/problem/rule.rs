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

/// A window's side that reaches this far is open, as no sequence is longer.
pub const OPEN: u32 = MAX_COUNT as u32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Rules {
    pub causal: Option<Causal>,
    /// Whether the last query's diagonal is the last key. Otherwise the first query's is the first.
    pub bottom_right: bool,
    /// How many keys before and after its diagonal a query sees.
    pub window: Option<(u32, u32)>,
    /// A query sees only the chunk of this many keys that its diagonal is in.
    pub chunk: Option<u32>,
    /// Whether each batch entry has its own number of keys, read from the device. In a packed batch or on a cache
    /// that is no rule: the sequence just ends there.
    pub key_lengths: bool,
}

impl Rules {
    /// As [stated](Self::stated), but one way for all that leave a single query the same keys.
    pub fn of(options: &Options) -> Self {
        let rules = Self::stated(options);
        if !options.has_single_steps() {
            return rules;
        }
        match rules.keys_before() {
            Some(_) => Self { causal: Some(Causal::BottomRight), bottom_right: true, ..rules },
            None => Self { causal: None, window: None, bottom_right: options.alibi_slopes, ..rules },
        }
    }

    pub fn stated(options: &Options) -> Self {
        let bounded = |keys: usize| keys.min(MAX_COUNT) as u32;
        Self {
            causal: options.causal,
            bottom_right: options.causal.or(options.diagonal) == Some(Causal::BottomRight),
            window: options.window.map(|[before, after]| (bounded(before), bounded(after))),
            chunk: options.chunk.map(bounded),
            key_lengths: options.key_lengths && options.sequences.is_none() && !options.cache,
        }
    }

    /// The most that any query sees before its diagonal.
    pub fn keys_before(&self) -> Option<u32> {
        self.reach(self.window.map(|(before, _)| before))
    }

    pub fn keys_after(&self) -> Option<u32> {
        if self.causal.is_some() { Some(0) } else { self.reach(self.window.map(|(_, after)| after)) }
    }

    /// The keys before and after the diagonal, if both sides are bounded.
    pub fn band(&self) -> Option<(u32, u32)> {
        self.keys_before().zip(self.keys_after())
    }

    fn reach(&self, of_window: Option<u32>) -> Option<u32> {
        let of_chunk = self.chunk.map(|keys| keys.saturating_sub(1));
        of_window.into_iter().chain(of_chunk).min().filter(|&keys| keys < OPEN)
    }

    /// Whether some queries of a sequence see other keys than the rest.
    pub fn differ_by_query(&self) -> bool {
        self.keys_before().is_some() || self.keys_after().is_some()
    }

    /// The key that `row` of `len_q` queries is aligned with. It may lie outside the batch entry's `keys`.
    pub fn diagonal(&self, row: u32, len_q: u32, keys: u32) -> i64 {
        i64::from(row) + if self.bottom_right { i64::from(keys) - i64::from(len_q) } else { 0 }
    }

    /// The keys that `row` of `len_q` queries sees, out of its batch entry's `keys`.
    pub fn visible(&self, row: u32, len_q: u32, keys: u32) -> Range<u32> {
        let diagonal = self.diagonal(row, len_q, keys);
        let clamp = |key: i64| key.clamp(0, keys.into()) as u32;
        let start = self.keys_before().map_or(0, |before| clamp(diagonal - i64::from(before)));
        let end = self.keys_after().map_or(keys, |after| clamp(diagonal + i64::from(after) + 1));
        let Some(chunk) = self.chunk.map(i64::from) else { return start..end };
        let first = diagonal - diagonal.rem_euclid(chunk);
        start.max(clamp(first))..end.min(clamp(first + chunk))
    }
}

impl Options {
    /// Whether each sequence has one query, with no key after its diagonal.
    pub fn has_single_steps(&self) -> bool {
        let (rules, len_q) = (Rules::stated(self), self.shape[2]);
        let is_last = rules.bottom_right || self.len_k.unwrap_or(len_q) == 1;
        self.max_len_q.unwrap_or(len_q) == 1 && (is_last || !rules.differ_by_query() && !self.alibi_slopes)
    }

    /// Whether the two corners differ only by a move of the window that is the same for every sequence.
    pub fn can_shift_corner(&self) -> bool {
        self.sequences.is_none()
            && !self.cache
            && !self.key_lengths
            && self.chunk.is_none()
            && !self.alibi_slopes
    }
}

/// In a file, an open side of a window is `"all"`.
pub mod window_sides {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use super::MAX_COUNT;

    #[derive(Serialize, Deserialize)]
    #[serde(rename_all = "lowercase", expecting = "each side of `window` is a number of keys, or \"all\"")]
    enum Side {
        All,
        #[serde(untagged)]
        Keys(usize),
    }

    pub fn serialize<S: Serializer>(window: &Option<[usize; 2]>, serializer: S) -> Result<S::Ok, S::Error> {
        let side = |keys| if keys < MAX_COUNT { Side::Keys(keys) } else { Side::All };
        window.map(|sides| sides.map(side)).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<[usize; 2]>, D::Error> {
        let keys = |side| if let Side::Keys(keys) = side { keys } else { usize::MAX };
        Ok(Option::<[Side; 2]>::deserialize(deserializer)?.map(|sides| sides.map(keys)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::problem::{DType, Problem, ProblemBuilder};

    fn rules(change: impl FnOnce(ProblemBuilder) -> ProblemBuilder) -> Rules {
        change(Problem::builder(DType::Bf16, [2; 4])).build().unwrap().rules
    }

    #[test]
    fn corners_differ_when_the_lengths_do() {
        let from = |corner| rules(|it| it.causal(corner));
        assert_eq!(from(Causal::TopLeft).visible(0, 2, 5), 0..1);
        assert_eq!(from(Causal::BottomRight).visible(0, 2, 5), 0..4);
        assert!(from(Causal::BottomRight).visible(2, 5, 2).is_empty());
    }

    #[test]
    fn a_single_step_has_the_same_rules_with_causality_and_without() {
        let step = || Problem::builder(DType::Bf16, [2, 2, 1, 8]).len_k(9);
        let of = |builder: ProblemBuilder| builder.build().unwrap().rules;
        assert_eq!(of(step().causal(Causal::BottomRight)), of(step()));
        assert_eq!(of(step().len_k(1).causal(Causal::TopLeft)), of(step()));
        assert_eq!(of(step().causal(Causal::TopLeft)).visible(0, 1, 9), 0..1);
        assert_eq!(of(step().window(2, 5).diagonal(Causal::BottomRight)).visible(0, 1, 9), 6..9);
        assert_eq!(of(step().causal(Causal::BottomRight).alibi()).diagonal(0, 1, 9), 8);
    }

    #[test]
    fn causality_cuts_a_window_at_the_diagonal() {
        assert_eq!(rules(|it| it.window(2, 1)).visible(4, 9, 9), 2..6);
        assert_eq!(rules(|it| it.window(2, 1).causal(Causal::TopLeft)).visible(4, 9, 9), 2..5);
    }

    #[test]
    fn a_query_sees_the_chunk_of_its_diagonal() {
        let chunked = rules(|it| it.chunk(4));
        assert_eq!([3, 4, 8].map(|row| chunked.visible(row, 10, 10)), [0..4, 4..8, 8..10]);
        assert_eq!(rules(|it| it.chunk(4).causal(Causal::BottomRight)).visible(0, 2, 8), 4..7);
        assert_eq!(rules(|it| it.chunk(4).window(1, 1)).visible(7, 10, 10), 6..8);
        assert!(rules(|it| it.chunk(4).diagonal(Causal::BottomRight)).visible(2, 5, 2).is_empty());
    }

    #[test]
    fn a_window_may_be_open_on_one_side_or_start_at_the_bottom_right() {
        let (open_after, open_before) =
            (rules(|it| it.window(2, usize::MAX)), rules(|it| it.window(usize::MAX, 1)));
        assert_eq!((open_after.visible(4, 9, 9), open_after.keys_after()), (2..9, None));
        assert_eq!((open_before.visible(4, 9, 9), open_before.keys_before()), (0..6, None));
        assert_eq!(rules(|it| it.window(2, 1).diagonal(Causal::BottomRight)).visible(0, 3, 9), 4..8);
        assert_eq!(
            rules(|it| it.window(usize::MAX, usize::MAX).diagonal(Causal::BottomRight)),
            Rules::default()
        );
    }
}
