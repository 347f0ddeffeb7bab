//! What is tuned: a call, and the patterns of its mask's contents and of its sequences' lengths.

mod causality;
mod grid;
mod lengths;
mod mask;
#[cfg(feature = "cli")]
pub mod model;
mod outline;
mod packing;
mod spelled;
pub mod spelling;
pub mod suite;
mod switches;

use std::{fmt, ops::Deref, sync::Arc};

pub use causality::Causality;
pub use grid::Grid;
use lengths::Lengths;
pub use mask::{Fill, Mask, MaskTensor, Pattern};
pub use outline::Outline;
pub use packing::{LengthPattern, Packing};
use serde::{Deserialize, Serialize};
use spelled::Spelled;

use crate::{
    error::{Result, ensure},
    problem::{Call, DType, Operand, Options, Problem},
};

/// The key of the database. Most calls are told by their [`Outline`] alone, which keeps a record small.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "Spelled", into = "Spelled")]
pub struct Workload {
    outline: Outline,
    /// Where it is not the outline's. It builds.
    exact: Option<Arc<Call>>,
    /// A user's own lengths, which fit the call. The outline has the pattern nearest to them.
    listed: Option<Arc<[u32]>>,
}

impl Workload {
    /// This very problem. `pattern` is what its mask holds; without one it is guessed from the strides. The
    /// lengths of a packed batch are guessed from its sizes.
    pub fn exact(problem: &Problem, pattern: Option<MaskTensor>) -> Result<Self> {
        let problem = problem.changed(|it| (it.mask_prepared, it.schedule) = (false, false))?;
        problem.forward()?;
        ensure!(
            !problem.is_empty(),
            Invalid,
            "a size of the call is 0, which leaves nothing to tune; give 1 or more"
        );
        let pattern = match (pattern, problem.layout(Operand::Mask)) {
            (None, mask) => mask.map(MaskTensor::guess),
            (Some(pattern), mask) => {
                let fits =
                    mask.is_some_and(|it| (it.dtype == DType::Bool) == (pattern.fill == Fill::Boolean));
                ensure!(fits, Invalid, "the call has no mask of the kind of `{pattern}`; make the two agree");
                Some(pattern)
            }
        };
        let outline = Outline::of(&problem, pattern);
        outline.packing.map_or(Ok(()), |_| Packing::check_count(outline.batch))?;
        let is_told = outline.problem().is_ok_and(|theirs| theirs == problem);
        Ok(Self { outline, exact: (!is_told).then(|| Arc::new(problem.call())), listed: None })
    }

    /// With the same contents, and options that no outline tells.
    fn changed(&self, change: impl FnOnce(&mut Options)) -> Result<Self> {
        let Self { outline, exact, .. } = Self::exact(&self.problem()?.changed(change)?, self.mask.tensor)?;
        Ok(Self { outline: Outline { packing: self.packing, ..outline }, exact, listed: self.listed.clone() })
    }

    /// A batch that is not packed stays as it is.
    #[must_use]
    pub fn with_length_pattern(self, pattern: LengthPattern) -> Self {
        let packing = self.packing.map(|it| Packing { pattern, ..it });
        Self { outline: Outline { packing, ..self.outline }, listed: None, ..self }
    }

    /// One on a cache, where so many keys are in use. Any other stays as it is.
    #[must_use]
    pub fn with_keys_in_use(self, keys: u32) -> Self {
        // An exact call tells its own.
        let fits = self.page.is_some()
            && self.exact.is_none()
            && u64::from(keys) <= u64::from(self.batch) * u64::from(self.len_k);
        let packing = self
            .packing
            .map(|it| if fits && keys > 0 { Packing { tokens: [it.tokens[0], keys], ..it } } else { it });
        Self { outline: Outline { packing, ..self.outline }, ..self }
    }

    fn with_lengths(self, lengths: Option<&Lengths>) -> Result<Self> {
        let Some(lengths) = lengths else { return Ok(self) };
        ensure!(self.packing.is_some(), Invalid, "only a packed call has lengths; give it `sequences`");
        let list = match lengths {
            Lengths::Pattern(pattern) => return Ok(self.with_length_pattern(*pattern)),
            Lengths::Listed(list) => list,
        };
        let (count, sum, longest) = (list.len(), list.iter().sum::<u32>(), list.iter().max().unwrap_or(&0));
        let (stated, rows) = match (self.page, self.rows()) {
            // Sequences may share pages.
            (Some(_), _) => (self.len_k, self.batch.saturating_mul(self.len_k)),
            (None, [queries, keys]) => (self.len_q.min(self.len_k), queries.min(keys)),
        };
        ensure!(
            count == self.batch as usize && sum <= rows && *longest <= stated,
            Invalid,
            "{count} lengths of up to {longest} and {sum} in all do not fit {} sequences of up to {stated} in \
             {rows} rows; make the sizes agree, or leave them out",
            self.batch
        );
        Ok(Self {
            listed: Some(list.clone()),
            ..self.with_length_pattern(LengthPattern::nearest(list, stated))
        })
    }

    /// The queries and keys of each sequence. A batch that is not packed has none.
    pub fn sequences(&self) -> Vec<[u32; 2]> {
        let Some(list) = &self.listed else { return self.outline.sequences() };
        let mut queries = list.to_vec();
        if self.page.is_some() {
            queries = LengthPattern::OneLong(None).falling(self.batch, self.len_q, self.rows()[0]);
        }
        queries.into_iter().zip(list.iter()).map(|(queries, &keys)| [queries, keys]).collect()
    }

    /// The operations of both products on the scores that causality, a window and chunks leave in each sequence.
    /// What hides keys by its contents (a tensor, key lengths) does not lower the count. Backward counts as 2.5
    /// forwards.
    pub fn flops(&self) -> f64 {
        self.sum_over_sequences(self.flops_of_sequence())
    }

    /// The bytes of K and V that those rules leave, if it [decodes](Outline::is_decoding).
    pub fn decoding_bytes(&self) -> Option<f64> {
        self.is_decoding().then(|| self.sum_over_sequences(self.bytes_of_sequence()))
    }

    fn sum_over_sequences(&self, of_sequence: impl Fn([u32; 2]) -> f64) -> f64 {
        match self.packing {
            Some(_) => self.sequences().into_iter().map(of_sequence).sum(),
            None => f64::from(self.batch) * of_sequence([self.len_q, self.len_k]),
        }
    }

    /// The [`shortened`](Self::shortened) workload on the same lengths and with the same score function, but with no
    /// mask or mask function.
    pub fn unmasked(&self) -> Result<Self> {
        let plain =
            Self { listed: self.listed.clone(), ..Outline { mask: Mask::default(), ..self.outline }.into() };
        let own = self.problem()?.options;
        if own.score.is_none() {
            return Ok(plain);
        }
        plain.changed(|it| {
            (it.score, it.tables, it.numbers, it.table_grads) =
                (own.score, own.tables, own.numbers, own.table_grads)
        })
    }

    /// The nearest workload that a suite's short keys spell.
    pub fn shortened(&self) -> Self {
        self.outline.into()
    }

    pub fn problem(&self) -> Result<Problem> {
        self.exact.as_ref().map_or_else(|| self.outline.problem(), |call| call.build())
    }

    /// The call that comes before a backward one. A forward workload is its own.
    pub fn forward(&self) -> Result<Self> {
        let outline = Outline { backward: false, deterministic: false, ..self.outline };
        if self.exact.is_some() {
            self.changed(|it| it.backward = false)
        } else {
            Ok(Self { outline, ..self.clone() })
        }
    }
}

impl From<Outline> for Workload {
    fn from(outline: Outline) -> Self {
        Self { outline, exact: None, listed: None }
    }
}

impl Deref for Workload {
    type Target = Outline;

    fn deref(&self) -> &Outline {
        &self.outline
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.outline.name(self.listed.is_some().then_some("listed"));
        let others = self.exact.iter().flat_map(|it| it.options.function_words().chain(["exact"]));
        formatter.pad(&others.fold(name, |name, word| format!("{name} {word}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::problem::Weights;

    #[test]
    fn an_exact_call_keeps_what_its_outline_cannot_tell() {
        let biased = Problem::builder(DType::Bf16, [2, 3, 5, 8]).mask(DType::F32).weights(Weights::Averaged);
        let problem = biased.strides(Operand::Mask, [0, 25, 5, 1]).backward().mask_grad([1, 3, 5, 5]);
        let problem = problem.build().unwrap();
        let workload = Workload::exact(&problem, None).unwrap();
        assert_eq!(workload.to_string(), "bf16 b2 h3 s5 d8 bias backward exact");
        assert_eq!(workload.problem().unwrap(), problem);
        assert_eq!(workload.forward().unwrap().problem().unwrap(), problem.forward().unwrap());
        assert_ne!(workload.shortened().problem().unwrap(), problem);
        assert_eq!(toml::from_str(&toml::to_string(&workload).unwrap()), Ok(workload.clone()));
        assert_eq!(serde_json::from_value::<Workload>(serde_json::json!(workload)).unwrap(), workload);
    }

    #[test]
    fn only_the_masks_are_taken_from_an_unmasked_one() {
        let workload = |keys: &str| {
            let text =
                format!("[[problem]]\nbatch = 2\nheads = 2\nlen_q = 9\nhead_dim = 8\ncausal = true\n{keys}");
            suite::parse(text.as_bytes(), "mine").unwrap().remove(0)
        };
        let (masks, score) = ("mask = 'window:3+padding'\nkeep = 'j != number0'", "score = 's * number0'");
        assert_eq!(workload(&format!("numbers = [2]\n{masks}")).unmasked().unwrap(), workload(""));
        let scored = format!("numbers = [2]\n{score}");
        assert_eq!(workload(&format!("{scored}\n{masks}")).unmasked().unwrap(), workload(&scored));
    }

    #[test]
    fn a_call_that_its_outline_tells_is_that_outline() {
        for mask in ["none", "window:3+key-lengths", "padding:min"] {
            let plain = Outline::new(DType::F16, [2, 4, 5, 8]);
            let outline = Outline { heads_kv: 2, softcap: true, mask: mask.parse().unwrap(), ..plain };
            let exact = Workload::exact(&outline.problem().unwrap(), outline.mask.tensor).unwrap();
            assert_eq!(exact, outline.into());
        }
    }
}
