//! A workload's causal corner, and how it is spelled.

use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};

use crate::{
    error::{Error, Result, error, suggestion},
    problem::Causal,
};

/// `false`; `true`, which is `top-left` as in PyTorch; or `bottom-right`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Causality(pub Option<Causal>);

impl Causality {
    const SPELLINGS: [(&str, Option<Causal>); 4] = [
        ("false", None),
        ("true", Some(Causal::TopLeft)),
        ("top-left", Some(Causal::TopLeft)),
        ("bottom-right", Some(Causal::BottomRight)),
    ];

    pub fn is_none(&self) -> bool {
        self.0.is_none()
    }

    /// What a table calls it.
    pub fn label(self) -> Option<&'static str> {
        self.0.map(|corner| if corner == Causal::TopLeft { "causal" } else { "causal=bottom-right" })
    }
}

impl FromStr for Causality {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let tidy = text.trim().to_lowercase().replace('_', "-");
        let found = Self::SPELLINGS.iter().find(|(spelling, _)| *spelling == tidy);
        found.map(|&(_, corner)| Self(corner)).ok_or_else(|| {
            error!(Invalid, "causal is `{text}`; {}", suggestion(&tidy, &Self::SPELLINGS.map(|it| it.0)))
        })
    }
}

impl Serialize for Causality {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Some(Causal::BottomRight) => serializer.serialize_str("bottom-right"),
            corner => serializer.serialize_bool(corner.is_some()),
        }
    }
}

impl<'de> Deserialize<'de> for Causality {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = toml::Value::deserialize(deserializer)?;
        value.as_str().map_or_else(|| value.to_string().parse(), str::parse).map_err(D::Error::custom)
    }
}
