//! A choice of family and of a value for each of its knobs.

use std::fmt;

use super::Family;
use crate::error::{Result, ensure, error, suggestion};

/// Something that the tuner may vary.
#[derive(Debug)]
pub struct Knob {
    pub name: &'static str,
    /// Every value it can take. A config that lacks the knob has the first.
    pub values: &'static [u32],
}

/// The values of a knob that is on or off.
pub const SWITCH: &[u32] = &[0, 1];

/// Every family has this knob. Tensors that its fastest loads cannot take are copied through the workspace.
static REPACK: Knob = Knob { name: "repack", values: SWITCH };

impl Knob {
    /// The family's own, and then those that all have.
    pub fn all_of(family: &dyn Family) -> impl Iterator<Item = &'static Self> + Clone + use<> {
        family.knobs().iter().chain([&REPACK])
    }

    /// Whether files spell it `true` and `false`.
    pub fn is_switch(&self) -> bool {
        self.values == SWITCH
    }
}

/// Holds only values that the family lists; whether they suit a problem is for [`super::program`].
#[derive(Clone)]
pub struct Config {
    family: &'static dyn Family,
    /// Of [`Knob::all_of`].
    values: Vec<u32>,
}

impl Config {
    pub(super) fn new(family: &'static dyn Family, own_values: &[u32]) -> Self {
        Self { family, values: [own_values, &[0]].concat() }
    }

    /// A config as a file or a command line spells it.
    pub fn from_names<'a>(family: &str, knobs: impl IntoIterator<Item = (&'a str, u32)>) -> Result<Self> {
        let family = super::family(family)?;
        let known: Vec<_> = Knob::all_of(family).collect();
        let mut values: Vec<u32> = known.iter().map(|knob| knob.values[0]).collect();
        for (name, value) in knobs {
            let index = known.iter().position(|knob| knob.name == name).ok_or_else(|| {
                let names: Vec<_> = known.iter().map(|knob| knob.name).collect();
                error!(Invalid, "{} has no knob `{name}`; {}", family.name(), suggestion(name, &names))
            })?;
            let allowed = known[index].values;
            ensure!(allowed.contains(&value), Invalid, "{name} is {value}; use one of {allowed:?}");
            values[index] = value;
        }
        Ok(Self { family, values })
    }

    pub fn family(&self) -> &'static dyn Family {
        self.family
    }

    pub fn knobs(&self) -> impl Iterator<Item = (&'static Knob, u32)> {
        Knob::all_of(self.family).zip(self.values.iter().copied())
    }

    /// In the order of its [`knobs`](Self::knobs).
    pub fn values(&self) -> &[u32] {
        &self.values
    }

    pub fn repacks(&self) -> bool {
        self.values.last() == Some(&1)
    }

    #[must_use]
    pub fn with_repack(&self, repacks: bool) -> Self {
        Self { family: self.family, values: [self.own_values(), &[repacks.into()]].concat() }
    }

    /// How many knobs differ. `None` for configs of different families.
    pub fn knobs_apart(&self, other: &Self) -> Option<usize> {
        let differing = self.values.iter().zip(&other.values).filter(|(one, other)| one != other);
        (self.family.name() == other.family.name()).then(|| differing.count())
    }

    /// How far it is from another of its family in the knobs that may change the time by more than a few percent,
    /// in halves of a doubling. With `is_estimated`, those that the family's estimate accounts for do not count.
    pub fn unlikeness(&self, other: &Self, is_estimated: bool) -> u32 {
        let [decisive, estimated] = self.family.decisive_knobs();
        let counts = |name| {
            name == REPACK.name || decisive.contains(&name) || !is_estimated && estimated.contains(&name)
        };
        let apart = |((knob, ours), (_, theirs)): ((&Knob, u32), (_, u32))| match ours.min(theirs) {
            _ if ours == theirs || !counts(knob.name) => 0,
            // Worse than any other size of tile.
            0 => 16,
            least => (2.0 * (ours.max(theirs) as f32 / least as f32).log2()).ceil() as u32,
        };
        self.knobs().zip(other.knobs()).map(apart).sum()
    }

    pub(super) fn own_values(&self) -> &[u32] {
        &self.values[..self.values.len() - 1]
    }

    fn identity(&self) -> (&'static str, &[u32]) {
        (self.family.name(), &self.values)
    }
}

impl PartialEq for Config {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Config {}

impl std::hash::Hash for Config {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

/// `hopper block_q=128 block_k=128 pingpong`: switches show only when they are on.
impl fmt::Display for Config {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.family.name())?;
        self.knobs().try_for_each(|(knob, value)| match (knob.is_switch(), value) {
            (true, 0) => Ok(()),
            (true, _) => write!(formatter, " {}", knob.name),
            (false, _) => write!(formatter, " {}={value}", knob.name),
        })
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

/// Reads what `Display` writes.
impl std::str::FromStr for Config {
    type Err = crate::error::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut words = text.split_whitespace();
        let family = words.next().unwrap_or_default();
        let knobs = words.map(|word| {
            let (name, value) = word.split_once('=').unwrap_or((word, "1"));
            let value =
                value.parse().map_err(|_| error!(Invalid, "{name} is `{value}`; give a whole number"))?;
            Ok((name, value))
        });
        Self::from_names(family, knobs.collect::<Result<Vec<_>>>()?)
    }
}

/// Declares a family's knobs once: as the struct `Knobs`, and as the table `Knobs::ALL`.
macro_rules! knobs {
    ($($(#[$doc:meta])* $name:ident: $type:ty = $values:expr,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(super) struct Knobs {
            $($(#[$doc])* pub $name: $type,)*
        }

        impl Knobs {
            pub const ALL: &[$crate::kernels::Knob] =
                &[$($crate::kernels::Knob { name: stringify!($name), values: $values },)*];

            pub fn of(config: &$crate::kernels::Config) -> Self {
                let &[$($name),*] = config.own_values() else { unreachable!("a config of another family") };
                Self { $($name: $crate::kernels::config::FromValue::from_value($name),)* }
            }

            pub fn into_config(self, family: &'static dyn $crate::kernels::Family) -> $crate::kernels::Config {
                $crate::kernels::Config::new(family, &[$(self.$name.into(),)*])
            }
        }
    };
}
pub(super) use knobs;

pub(super) trait FromValue {
    fn from_value(value: u32) -> Self;
}

impl FromValue for u32 {
    fn from_value(value: u32) -> Self {
        value
    }
}

impl FromValue for bool {
    fn from_value(value: u32) -> Self {
        value != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_config_reads_back_from_its_text() {
        let config: Config = "hopper block_q=192 block_k=96 pingpong".parse().unwrap();
        assert_eq!(config.to_string().parse::<Config>().unwrap(), config);
        assert!(config.knobs().any(|(knob, value)| knob.name == "block_k" && value == 96));
    }

    #[test]
    fn decisive_knobs_are_knobs() {
        for family in crate::kernels::families() {
            for name in family.decisive_knobs().concat() {
                assert!(family.knobs().iter().any(|knob| knob.name == name), "{} {name}", family.name());
            }
        }
    }

    #[test]
    fn unknown_knobs_and_values_are_refused() {
        let message = |text: &str| text.parse::<Config>().unwrap_err().to_string();
        assert!(message("hopper blockq=128").contains("did you mean `block_q`"));
        assert!(message("hopper block_q=100").contains("block_q is 100"));
        assert!(message("hoper").contains("did you mean `hopper`"));
    }
}
