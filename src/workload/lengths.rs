//! How `lengths` is spelled: a pattern, a list, or on the command line a file that holds a list.

use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};

use super::LengthPattern;
use crate::error::{Result, ensure, error};

/// A record holds the whole list, in one line.
const MAX_LISTED: usize = 1 << 16;

#[derive(Clone, Debug, PartialEq)]
pub enum Lengths {
    Pattern(LengthPattern),
    /// Of each sequence, which has as many keys as queries, or on a cache so many keys. Their sum is a `u32`, and not 0.
    Listed(Arc<[u32]>),
}

/// What one key or flag gives. Like any other's, its values multiply out.
#[derive(Clone, Debug, PartialEq)]
pub struct Choices(pub Vec<Lengths>);

impl Lengths {
    /// What sizes an outline by. A list's own pattern is found once the sizes are known.
    pub(super) fn pattern(&self) -> LengthPattern {
        match self {
            Self::Pattern(pattern) => *pattern,
            Self::Listed(_) => LengthPattern::Equal,
        }
    }

    fn listed(words: impl Iterator<Item = impl AsRef<str>>) -> Result<Self> {
        let length = |(place, word): (usize, _)| {
            let word: String = AsRef::<str>::as_ref(&word).chars().take(24).collect();
            let refusal =
                |_| error!(Invalid, "length {} is `{word}`; give a whole number from 0 up", place + 1);
            super::spelling::count(&word).map_err(refusal)
        };
        let list: Arc<[u32]> = words.take(MAX_LISTED + 1).enumerate().map(length).collect::<Result<_>>()?;
        ensure!(list.len() <= MAX_LISTED, Invalid, "there are over {MAX_LISTED} lengths; give a pattern");
        let tokens: u64 = list.iter().copied().map(u64::from).sum();
        ensure!(tokens > 0, Invalid, "there is no length above 0; give that of each sequence");
        ensure!(tokens <= 1 << 29, Invalid, "the lengths add up to {tokens}; keep them within 2^29");
        Ok(Self::Listed(list))
    }

    fn of_value(value: &toml::Value) -> Result<Self> {
        match value {
            toml::Value::String(text) => text.parse().map(Self::Pattern),
            toml::Value::Array(items) => Self::listed(items.iter().map(toml::Value::to_string)),
            other => Err(error!(Invalid, "lengths is {other}; give a pattern, or a list of whole numbers")),
        }
    }
}

impl Serialize for Lengths {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Pattern(pattern) => serializer.collect_str(pattern),
            Self::Listed(list) => serializer.collect_seq(list.iter()),
        }
    }
}

impl<'de> Deserialize<'de> for Lengths {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::of_value(&toml::Value::deserialize(deserializer)?).map_err(D::Error::custom)
    }
}

impl Choices {
    /// In a suite, a list of numbers is one value. It cannot name a file, so a suite stands alone.
    pub fn of_key<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Self>, D::Error> {
        let items = match toml::Value::deserialize(deserializer)? {
            toml::Value::Array(items) if items.first().is_some_and(|it| it.is_str() || it.is_array()) => {
                items
            }
            item => vec![item],
        };
        let choices = items.iter().map(Lengths::of_value).collect::<Result<_>>();
        Ok(vec![Self(choices.map_err(D::Error::custom)?)])
    }
}

#[cfg(feature = "cli")]
mod flag {
    use std::{path::Path, str::FromStr};

    use super::{Choices, Lengths};
    use crate::{
        error::{Error, Result, error},
        files,
    };

    const MAX_FILE_BYTES: u64 = 1 << 20;

    /// Numbers joined by commas, or patterns and files joined by commas.
    impl FromStr for Choices {
        type Err = Error;

        fn from_str(text: &str) -> Result<Self> {
            let is_of_list = |it: char| it.is_ascii_digit() || "[], -kK".contains(it);
            if text.chars().all(is_of_list) && !text.starts_with(['k', 'K']) {
                return Ok(Self(vec![numbers(text)?]));
            }
            let choice = |word: &str| match word.parse() {
                Err(_) if word.contains(['/', '.']) || Path::new(word).is_file() => {
                    let bytes = files::read_limited(word.as_ref(), MAX_FILE_BYTES)?;
                    numbers(files::as_utf8(&bytes, word)?).map_err(|cause| error!(File, "{word}: {cause}"))
                }
                pattern => pattern.map(Lengths::Pattern),
            };
            text.split(',').map(choice).collect::<Result<_>>().map(Self)
        }
    }

    /// Between white space or commas, perhaps in the brackets of JSON.
    fn numbers(text: &str) -> Result<Lengths> {
        let text = text.trim_start_matches('\u{feff}').trim();
        let bare = text.strip_prefix('[').and_then(|it| it.strip_suffix(']')).unwrap_or(text);
        Lengths::listed(bare.split(|it: char| it == ',' || it.is_whitespace()).filter(|it| !it.is_empty()))
    }

    #[cfg(test)]
    mod tests {
        use super::*;

        fn of_file(contents: impl AsRef<[u8]>) -> Result<Choices> {
            let file = tempfile::Builder::new().prefix("Lengths").tempfile().unwrap();
            std::fs::write(file.path(), contents).unwrap();
            file.path().to_str().unwrap().parse()
        }

        #[test]
        fn every_spelling_of_a_list_means_the_same() {
            let expected = Choices(vec![Lengths::Listed([5, 0, 120].into())]);
            for text in ["5 0 120", "\u{feff}5\r\n0\r\n120\r\n", "[\n  5,\n  0,\n  120\n]\n", "5,0,\t120,"] {
                assert_eq!(of_file(text).unwrap(), expected, "{text}");
            }
            assert_eq!("5,0,120".parse::<Choices>().unwrap(), expected);
            assert_eq!("Equal,one_long:9".parse::<Choices>().unwrap().0.len(), 2);
        }

        #[test]
        fn what_is_no_list_is_named() {
            for (refused, words) in [
                (of_file("5 -1"), "length 2 is `-1`"),
                (of_file("[5, 6"), "length 1 is `[5`"),
                (of_file("7.5"), "whole number"),
                (of_file(""), "no length above 0"),
                (of_file(b"\xff\xfe5\0"), "not UTF-8"),
                (of_file("4000000000 4000000000"), "add up to 8000000000"),
                (of_file("1 ".repeat(70_000)), "over 65536 lengths"),
                (of_file(" ".repeat(2 << 20)), "over 1 MiB"),
                ("absent.txt".parse(), "cannot read absent.txt"),
                ("spred".parse(), "did you mean `spread`"),
                ("spread:0".parse(), "from 1 up"),
            ] {
                let message = refused.unwrap_err().to_string();
                assert!(message.contains(words), "{message}");
            }
        }
    }
}
