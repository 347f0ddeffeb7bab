//! What is tuned: a call, and the pattern of its mask's contents.

mod causality;
mod grid;
mod mask;
mod outline;
mod spelled;
pub mod suite;
mod switches;

use std::{fmt, ops::Deref, sync::Arc};

pub use causality::Causality;
pub use grid::Grid;
pub use mask::{Fill, Mask, MaskTensor, Pattern};
pub use outline::Outline;
use serde::{Deserialize, Serialize};
use spelled::Spelled;

use crate::{
    error::{Result, ensure},
    problem::{Call, DType, Problem},
};

/// The key of the database. Most calls are told by their [`Outline`] alone, which keeps a record small.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "Spelled", into = "Spelled")]
pub struct Workload {
    outline: Outline,
    /// Where it is not the outline's. It builds.
    exact: Option<Arc<Call>>,
}

impl Workload {
    /// This very problem. `pattern` is what its mask holds; without one it is guessed from the strides.
    pub fn exact(problem: &Problem, pattern: Option<MaskTensor>) -> Result<Self> {
        let problem = problem.changed(|it| it.mask_prepared = false)?;
        problem.forward()?;
        ensure!(
            !problem.is_empty(),
            Invalid,
            "a size of the call is 0, which leaves nothing to tune; give 1 or more"
        );
        let pattern = match (pattern, problem.mask) {
            (None, mask) => mask.as_ref().map(MaskTensor::guess),
            (Some(pattern), mask) => {
                let fits =
                    mask.is_some_and(|it| (it.dtype == DType::Bool) == (pattern.fill == Fill::Boolean));
                ensure!(fits, Invalid, "the call has no mask of the kind of `{pattern}`; make the two agree");
                Some(pattern)
            }
        };
        let outline = Outline::of(&problem, pattern);
        let is_told = outline.problem().is_ok_and(|theirs| theirs == problem);
        Ok(Self { outline, exact: (!is_told).then(|| Arc::new(problem.call())) })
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
        match self.exact {
            Some(_) => Self::exact(&self.problem()?.forward()?, self.mask.tensor),
            None => Ok(Outline { backward: false, deterministic: false, ..self.outline }.into()),
        }
    }
}

impl From<Outline> for Workload {
    fn from(outline: Outline) -> Self {
        Self { outline, exact: None }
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
        formatter.pad(&format!("{}{}", self.outline, if self.exact.is_some() { " exact" } else { "" }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::problem::{Operand, Weights};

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
    fn a_call_that_its_outline_tells_is_that_outline() {
        for mask in ["none", "window:3+key-lengths", "padding:min"] {
            let plain = Outline::new(DType::F16, [2, 4, 5, 8]);
            let outline = Outline { heads_kv: 2, softcap: true, mask: mask.parse().unwrap(), ..plain };
            let exact = Workload::exact(&outline.problem().unwrap(), outline.mask.tensor).unwrap();
            assert_eq!(exact, outline.into());
        }
    }
}
