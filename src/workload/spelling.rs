//! Sizes and switches, as people type them in suites and on the command line.

use std::str::FromStr;

use crate::error::{Error, Result, error};

/// `8192`, `8k` or `1.5M`, where a k is 1024.
pub fn count(text: &str) -> Result<u32> {
    let tidy = text.trim().to_lowercase().replace('_', "");
    let scaled = |suffix, unit: f64| Some(tidy.strip_suffix(suffix)?.parse::<f64>().ok()? * unit);
    let number =
        scaled('k', 1024.0).or(scaled('m', 1024.0 * 1024.0)).or(tidy.parse::<u32>().ok().map(f64::from));
    let number = number.filter(|it| it.fract() == 0.0 && (0.0..=u32::MAX.into()).contains(it));
    number
        .map(|it| it as u32)
        .ok_or_else(|| error!(Invalid, "give a whole number under 2^32, as in 8192 or 8k"))
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Flag(pub bool);

/// A softcap may be given as it is in the model, though its size has no bearing on speed. With 0 there is none.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cap(pub bool);

/// Like [`Cap`], for dropout.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate(pub bool);

impl FromStr for Flag {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.trim().to_lowercase().parse().map(Self).map_err(|_| error!(Invalid, "give true or false"))
    }
}

impl FromStr for Cap {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        is_on(text, f32::MAX)
            .map(Self)
            .ok_or_else(|| error!(Invalid, "give a number from 0 up, true or false"))
    }
}

impl FromStr for Rate {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        is_on(text, 1.0).map(Self).ok_or_else(|| error!(Invalid, "give a rate from 0 to 1, true or false"))
    }
}

fn is_on(text: &str, most: f32) -> Option<bool> {
    let number = text.trim().parse().ok().filter(|it| (0.0..=most).contains(it));
    number.map(|it| it > 0.0).or(text.parse().ok().map(|Flag(is_on)| is_on))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_may_have_a_unit() {
        assert_eq!(
            ["8192", " 8k", "8K", "0.5k", "1M", "1_000"].map(|it| count(it).unwrap()),
            [8192, 8192, 8192, 512, 1 << 20, 1000]
        );
        for text in ["", "k", "-1", "-1k", "1.5", "0.1k", "8kb", "4096m", "nank", "infk"] {
            assert!(count(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_number_turns_a_softcap_or_dropout_on() {
        assert_eq!(
            ["50", "0.5", "0", "TRUE", "false"].map(|it| it.parse::<Cap>().unwrap().0),
            [true, true, false, true, false]
        );
        assert!("0.1".parse::<Rate>().unwrap().0);
        assert!(
            "10".parse::<Rate>().is_err() && "-1".parse::<Cap>().is_err() && "4".parse::<Flag>().is_err()
        );
    }
}
