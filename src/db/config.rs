//! A config as a record or a bundle stores it, whichever release wrote it.

use std::{collections::BTreeMap, iter};

use serde::{Deserialize, Serialize};
use toml::Value;

use crate::{
    error::{Result, error},
    kernels::{self, Config, Knob},
};

/// A config as its file spells it, unchecked, so that rewriting the file loses nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "SpelledConfig", into = "SpelledConfig")]
pub struct StoredConfig {
    pub family: String,
    /// Each name and its value as TOML, all ended by a zero. A map would take ten times the memory.
    knobs: Box<str>,
}

#[derive(Serialize, Deserialize)]
struct SpelledConfig {
    family: String,
    #[serde(flatten)]
    knobs: BTreeMap<String, Value>,
}

impl StoredConfig {
    fn new<'a>(family: &str, knobs: impl Iterator<Item = (&'a str, Value)>) -> Self {
        let mut text = String::new();
        for (name, value) in knobs {
            // `Value` is slow to spell itself, and a database has many.
            let value = match value {
                Value::Boolean(on) => on.to_string(),
                Value::Integer(number) => number.to_string(),
                other => other.to_string(),
            };
            text.extend([name, "\0", &value, "\0"]);
        }
        Self { family: family.to_owned(), knobs: text.as_str().into() }
    }

    /// From what a [`Config`] displays.
    pub fn of_line(line: &str) -> Self {
        let mut words = line.split_whitespace();
        let family = words.next().unwrap_or_default().to_owned();
        let knobs = words.map(|word| word.split_once('=').unwrap_or((word, "true")));
        let knobs: String = knobs.flat_map(|(name, value)| [name, "\0", value, "\0"]).collect();
        Self { family, knobs: knobs.into() }
    }

    /// The config without its [retired knobs](Self::retired_knobs).
    pub fn parse(&self) -> Result<Config> {
        let values = self.knobs().filter(|(name, _)| !self.is_retired(name)).map(|(name, value)| {
            let number = value.parse().ok().or_else(|| value.parse::<bool>().ok().map(u32::from));
            let number = number
                .ok_or_else(|| error!(Invalid, "{name} is {value}; give a whole number, true or false"))?;
            Ok((name, number))
        });
        Config::from_names(&self.family, values.collect::<Result<Vec<_>>>()?)
    }

    /// Those that another release may have had, and this one lacks.
    pub fn retired_knobs(&self) -> impl Iterator<Item = &str> {
        self.knobs().map(|(name, _)| name).filter(|name| self.is_retired(name))
    }

    /// A misspelt knob is told from a retired one by the knob that it displaced.
    fn is_retired(&self, name: &str) -> bool {
        let Ok(known) = kernels::family(&self.family).map(Knob::all_of) else { return false };
        let is_displaced =
            |knob: &str| strsim::damerau_levenshtein(knob, name) <= 2 && self.knobs().all(|it| it.0 != knob);
        known.clone().all(|knob| knob.name != name) && !known.into_iter().any(|knob| is_displaced(knob.name))
    }

    fn knobs(&self) -> impl Iterator<Item = (&str, &str)> {
        let mut words = self.knobs.split_terminator('\0');
        iter::from_fn(move || words.next().zip(words.next()))
    }
}

impl TryFrom<SpelledConfig> for StoredConfig {
    type Error = &'static str;

    fn try_from(SpelledConfig { family, knobs }: SpelledConfig) -> Result<Self, Self::Error> {
        if knobs.keys().any(|name| name.contains('\0')) {
            return Err("a knob has U+0000 in its name");
        }
        Ok(Self::new(&family, knobs.iter().map(|(name, value)| (name.as_str(), value.clone()))))
    }
}

impl From<StoredConfig> for SpelledConfig {
    fn from(config: StoredConfig) -> Self {
        let value = |text: &str| text.parse().unwrap_or_else(|_| Value::from(text));
        let knobs = config.knobs().map(|(name, text)| (name.to_owned(), value(text))).collect();
        Self { family: config.family, knobs }
    }
}

impl From<&Config> for StoredConfig {
    fn from(config: &Config) -> Self {
        let knobs = config.knobs().map(|(knob, value)| {
            (knob.name, if knob.is_switch() { Value::from(value != 0) } else { Value::from(value) })
        });
        Self::new(config.family().name(), knobs.collect::<BTreeMap<_, _>>().into_iter())
    }
}
