//! The patterns of a packed batch's lengths, and the lengths that they make.

use std::{fmt, iter, str::FromStr};

use crate::{
    error::{Error, Result, ensure, error, suggestion},
    problem::Problem,
};

/// The host makes a length for each.
const MAX_SEQUENCES: u32 = 1 << 20;

/// How the rows are shared out. A number is the longest sequence, where that is less than the stated maximum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum LengthPattern {
    /// `equal`
    Equal,
    /// `spread[:N]`: each is shorter than the one before by the same factor.
    Spread(Option<u32>),
    /// `one-long[:N]`: the others are spread from twice their mean down.
    OneLong(Option<u32>),
}

/// What an outline has only if it is packed. Its `batch` then counts sequences, and its lengths are their maxima.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Packing {
    pub pattern: LengthPattern,
    /// The rows of Q, and of K and V.
    pub tokens: [u32; 2],
}

impl Packing {
    /// The keys have as many more rows as their maximum is longer.
    pub fn new(pattern: LengthPattern, tokens: u32, [len_q, len_k]: [u32; 2]) -> Self {
        let keys = u64::from(tokens) * u64::from(len_k) / u64::from(len_q.max(1));
        Self { pattern, tokens: [tokens, keys.try_into().unwrap_or(u32::MAX)] }
    }

    /// With the pattern that such sizes usually mean.
    pub(super) fn of(problem: &Problem) -> Option<Self> {
        if problem.is_on_cache() {
            let (pattern, [pages, _, page_keys, _]) = (LengthPattern::Spread(None), problem.k.sizes);
            let usual = pattern.usual_tokens(problem.sequences(), problem.max_lengths()[1]);
            let queries = problem.batch().saturating_mul(problem.len_q());
            return Some(Self { pattern, tokens: [queries, usual.min(pages.saturating_mul(page_keys))] });
        }
        let tokens = [problem.len_q(), problem.len_k()];
        let [mean, most] = [problem.mean_lengths()[1], problem.max_lengths()[1]];
        let pattern = match most / mean.max(1) {
            _ if most - mean <= mean / 8 => LengthPattern::Equal,
            ..4 => LengthPattern::Spread(None),
            // A bound that is all rows says nothing of them.
            _ if most == tokens[1] => LengthPattern::Spread(Some(3 * mean)),
            4..8 => LengthPattern::Spread(None),
            _ => LengthPattern::OneLong(None),
        };
        problem.is_packed().then_some(Self { pattern, tokens })
    }

    pub(super) fn check_count(sequences: u32) -> Result<()> {
        ensure!(
            sequences <= MAX_SEQUENCES,
            Unsupported,
            "the batch has {sequences} sequences; tune one of up to {MAX_SEQUENCES}"
        );
        Ok(())
    }

    /// Short keys whose sizes contradict each other are a mistake, though a call may have such. A cache
    /// may have room for more keys than it holds.
    pub(super) fn check(&self, sequences: u32, longest: [u32; 2], is_paged: bool) -> Result<()> {
        Self::check_count(sequences)?;
        for (axis, [total, most]) in [["tokens", "len_q"], ["tokens_k", "len_k"]].into_iter().enumerate() {
            let (tokens, longest) = (self.tokens[axis], longest[axis]);
            let room = u64::from(sequences) * u64::from(longest);
            let least = if is_paged && axis == 1 { 1 } else { longest };
            ensure!(
                least <= tokens && u64::from(tokens) <= room,
                Invalid,
                "{total} is {tokens}, with batch {sequences} and {most} {longest}; give {least} to {room}"
            );
        }
        Ok(())
    }

    /// The queries and keys of each sequence, in a fixed order that looks random.
    pub(super) fn lengths(&self, sequences: u32, longest: [u32; 2]) -> Vec<[u32; 2]> {
        let [queries, keys] = [0, 1].map(|it| self.pattern.falling(sequences, longest[it], self.tokens[it]));
        let mut lengths: Vec<_> = iter::zip(1_u32.., iter::zip(queries, keys)).collect();
        lengths.sort_by_key(|(place, _)| place.wrapping_mul(0x9e37_79b9));
        lengths.into_iter().map(|(_, pair)| pair.into()).collect()
    }
}

impl LengthPattern {
    const FORMS: &[&str] = &["equal", "spread", "one-long"];

    /// The one that shares these lengths out most alike, under a stated maximum.
    pub fn nearest(lengths: &[u32], stated: u32) -> Self {
        let mut falling = lengths.to_vec();
        falling.sort_unstable_by(|one, other| other.cmp(one));
        let tokens = falling.iter().fold(0_u32, |sum, &length| sum.saturating_add(length));
        let longest = falling.first().copied().filter(|&it| (1..=stated / 2).contains(&it));
        let rows_apart = |pattern: &Self| -> u64 {
            let made = pattern.falling(falling.len() as u32, stated, tokens);
            iter::zip(made, &falling).map(|(made, &real)| u64::from(made.abs_diff(real))).sum()
        };
        let patterns = [Self::Equal, Self::Spread(longest), Self::OneLong(longest)];
        patterns.into_iter().min_by_key(rows_apart).unwrap_or(Self::Equal)
    }

    /// Where only the sequences are given.
    pub fn usual_tokens(self, sequences: u32, stated: u32) -> u32 {
        let (longest, other) = self.usual_lengths(stated);
        other.saturating_mul(sequences.saturating_sub(1)).saturating_add(longest).max(stated)
    }

    /// Where only the tokens are given.
    pub(super) fn usual_sequences(self, tokens: u32, stated: u32) -> u32 {
        let (longest, other) = self.usual_lengths(stated);
        1 + tokens.saturating_sub(longest).div_ceil(other)
    }

    /// The longest, and the mean of the others. A spread then ends at about a sixteenth.
    fn usual_lengths(self, stated: u32) -> (u32, u32) {
        let longest = self.longest(stated).max(1);
        let share = match self {
            Self::Equal => 1,
            Self::Spread(_) => 3,
            Self::OneLong(_) => 16,
        };
        (longest, longest.div_ceil(share))
    }

    fn longest(self, stated: u32) -> u32 {
        match self {
            Self::Spread(Some(longest)) | Self::OneLong(Some(longest)) => longest.min(stated),
            _ => stated,
        }
    }

    /// From the longest down. They add up to `tokens`, unless the longest leaves some rows unused.
    pub(super) fn falling(self, count: u32, stated: u32, tokens: u32) -> Vec<u32> {
        let Some(others) = count.checked_sub(1) else { return Vec::new() };
        let longest = self.longest(stated);
        let tokens = tokens.min(longest.saturating_mul(count));
        // It leaves the others a row each.
        let first = longest.min(tokens.saturating_sub(others));
        match self {
            Self::Spread(_) if first > 0 => geometric(count, first, tokens),
            Self::OneLong(_) if first > 0 => {
                let twice_the_mean = (tokens - first).div_ceil(others.max(1)).saturating_mul(2);
                let rest = Self::Spread(None).falling(others, twice_the_mean.min(first), tokens - first);
                iter::once(first).chain(rest).collect()
            }
            _ => (0..count).map(|place| tokens / count + u32::from(place < tokens % count)).collect(),
        }
    }
}

/// Finds the factor by bisection. It only multiplies and adds, so every machine makes the same lengths.
fn geometric(count: u32, first: u32, tokens: u32) -> Vec<u32> {
    let terms = |factor: f64| {
        let next = move |term: &f64| Some((term * factor).max(1.0));
        iter::successors(Some(f64::from(first)), next).take(count as usize)
    };
    let (mut low, mut high) = (0.0, 1.0);
    for _ in 0..f64::MANTISSA_DIGITS {
        let middle = (low + high) / 2.0;
        *if terms(middle).sum::<f64>() < f64::from(tokens) { &mut low } else { &mut high } = middle;
    }
    // Rounding the ends, and not the lengths, keeps their sum.
    let (mut end, mut used) = (0.0, 0);
    let rounded = |term: f64| {
        end += term;
        let length = ((end.round() as u32).min(tokens) - used).min(first);
        used += length;
        length
    };
    terms(high).map(rounded).collect()
}

impl FromStr for LengthPattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let tidy = text.to_lowercase().replace('_', "-");
        let (name, number) = tidy.split_once(':').map_or((&tidy[..], None), |(name, it)| (name, Some(it)));
        let longest = |word: &str| {
            let parsed = super::spelling::count(word).ok().filter(|&longest| longest > 0);
            parsed.ok_or_else(|| {
                error!(Invalid, "lengths `{text}` has `{word}`; give a whole number from 1 up")
            })
        };
        match name.trim() {
            "equal" if number.is_none() => Ok(Self::Equal),
            "spread" => number.map(longest).transpose().map(Self::Spread),
            "one-long" => number.map(longest).transpose().map(Self::OneLong),
            _ => Err(error!(Invalid, "unknown lengths `{text}`; {}", suggestion(text, Self::FORMS))),
        }
    }
}

impl fmt::Display for LengthPattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, longest) = match *self {
            Self::Equal => ("equal", None),
            Self::Spread(longest) => ("spread", longest),
            Self::OneLong(longest) => ("one-long", longest),
        };
        formatter.write_str(name)?;
        longest.map_or(Ok(()), |longest| write!(formatter, ":{longest}"))
    }
}

#[cfg(test)]
mod tests {
    use super::{LengthPattern::*, *};

    #[test]
    fn each_pattern_has_its_shape() {
        assert_eq!(Equal.falling(4, 100, 202), [51, 51, 50, 50]);
        assert_eq!(Spread(None).falling(5, 160, 310), [160, 80, 40, 20, 10]);
        assert_eq!(Spread(Some(160)).falling(5, 300, 310), [160, 80, 40, 20, 10]);
        assert_eq!(OneLong(None).falling(4, 900, 960), [900, 40, 15, 5]);
    }

    #[test]
    fn lengths_meet_any_sizes() {
        for pattern in [Equal, Spread(None), OneLong(None)] {
            for (count, longest) in
                [1, 2, 7, 1000].into_iter().flat_map(|it| [(it, 1), (it, 90), (it, 14_000)])
            {
                let room: u32 = count * longest;
                for tokens in [longest, longest + count - 1, room.div_ceil(3).max(longest), room, room + 5] {
                    let lengths = pattern.falling(count, longest, tokens);
                    let found = (lengths.len() as u32, lengths.iter().sum::<u32>());
                    assert_eq!(found, (count, tokens.min(room)), "{pattern} {longest}");
                    assert!(lengths.iter().all(|&it| it <= longest && (it > 0 || tokens < count)));
                    assert!(pattern == Equal || tokens < longest + count - 1 || lengths[0] == longest);
                }
            }
        }
    }

    #[test]
    fn the_nearest_pattern_goes_by_the_real_lengths() {
        let documents = [310, 2400, 120, 900, 1500, 200, 520];
        assert_eq!(LengthPattern::nearest(&documents, 2400), Spread(None));
        assert_eq!(LengthPattern::nearest(&documents, 5950), Spread(Some(2400)));
        assert_eq!(LengthPattern::nearest(&[300, 500, 9000, 200, 700, 400], 9000), OneLong(None));
        assert_eq!(LengthPattern::nearest(&[512; 9], 4096), Equal);
    }
}
