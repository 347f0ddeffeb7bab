//! Score and mask functions: small expressions that kernels evaluate for each query and key.
//!
//! An [`Expr`] has no types. Those follow from a call's tables and numbers, and give its [`Functions`], which
//! differentiate themselves, evaluate themselves for the reference, and write themselves as CUDA.

mod captures;
mod cuda;
mod derivative;
mod evaluate;
mod expr;
mod graph;
mod parse;
mod print;
#[cfg(test)]
mod tests;
mod typed;

use std::{
    collections::HashMap,
    fmt,
    hash::{Hash, Hasher},
    str::FromStr,
    sync::{LazyLock, Mutex},
};

pub use captures::{List, MOST_NUMBERS, MOST_TABLES, Scalar, Table};
pub use cuda::Code;
pub use evaluate::{Evaluator, Position};
pub use expr::Expr;
pub use graph::Variable;
pub use typed::{Functions, Signature};

use crate::{
    error::{Error, Result},
    threads::lock,
};

/// An expression as a call holds it. Each is kept once and for good, as its kernels are, so that calls stay `Copy`.
#[derive(Clone, Copy, Debug)]
pub struct Function(&'static (String, Expr));

impl Function {
    pub fn expr(self) -> &'static Expr {
        &self.0.1
    }
}

impl From<Expr> for Function {
    fn from(expr: Expr) -> Self {
        static KNOWN: LazyLock<Mutex<HashMap<&str, Function>>> = LazyLock::new(Mutex::default);
        let (text, mut known) = (expr.to_string(), lock(&KNOWN));
        known.get(&text[..]).copied().unwrap_or_else(|| {
            let function = Self(Box::leak(Box::new((text, expr))));
            known.insert(&function.0.0, function);
            function
        })
    }
}

impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl Eq for Function {}

impl Hash for Function {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.0.hash(state);
    }
}

impl Ord for Function {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.0.0.cmp(&other.0.0)
    }
}

impl PartialOrd for Function {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for Function {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&self.0.0)
    }
}

impl FromStr for Function {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.parse::<Expr>().map(Self::from)
    }
}
