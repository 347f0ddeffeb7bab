//! A workload's mask, and how it is spelled.

use std::{fmt, str::FromStr};

use crate::{
    error::{Error, Result, ensure, error, suggestion},
    problem::{Causal, DType, Layout, OPEN, Options, Rules},
};

/// Rules and a generated tensor, spelled as `none` or as parts joined by `+`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Mask {
    pub tensor: Option<MaskTensor>,
    /// `window:BEFORE:AFTER`. `window:W` is the diagonal and the `W - 1` keys before it. Either
    /// side may be `all`.
    pub window: Option<(u32, u32)>,
    /// `chunk:N`
    pub chunk: Option<u32>,
    /// `bottom-right`: where the diagonal starts without causality.
    pub bottom_right: bool,
    /// `key-lengths`
    pub key_lengths: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct MaskTensor {
    pub pattern: Pattern,
    pub fill: Fill,
}

/// Which keys a generated tensor leaves visible.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Pattern {
    /// `all-true`
    AllTrue,
    /// `window-tensor:W`: the diagonal and the `W - 1` keys before it.
    Window(u32),
    /// `causal-tensor`
    Causal,
    /// `padding`: from a quarter of the keys in the first batch entry to all in the last.
    Padding,
    /// `documents:N`: causal within each of `N` documents of growing length.
    Documents(u32),
    /// `random`: each key with probability one half.
    Random,
    /// `bias`: all of them, with normal values added.
    Bias,
}

/// How a tensor marks visible and hidden keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Fill {
    /// True and false.
    Boolean,
    /// `:additive`: 0 and `-inf`.
    Additive,
    /// `:min`: 0 and the dtype's lowest finite number.
    Min,
}

impl MaskTensor {
    /// The pattern that masks with such strides usually hold.
    pub fn guess(mask: &Layout) -> Self {
        let fill = if mask.dtype == DType::Bool { Fill::Boolean } else { Fill::Additive };
        let pattern = match mask.strides {
            [_, head, ..] if head != 0 && fill == Fill::Additive => Pattern::Bias,
            [_, _, 0, _] => Pattern::Padding,
            _ => Pattern::Random,
        };
        Self { pattern, fill }
    }

    pub fn dtype(&self, q_dtype: DType) -> DType {
        if self.fill == Fill::Boolean { DType::Bool } else { q_dtype }
    }
}

impl Mask {
    const FORMS: &[&str] = &[
        "none",
        "window:W",
        "window:BEFORE:AFTER",
        "chunk:N",
        "bottom-right",
        "key-lengths",
        "all-true",
        "window-tensor:W",
        "causal-tensor",
        "padding",
        "documents:N",
        "random",
        "bias",
    ];

    pub fn is_none(&self) -> bool {
        *self == Self::default()
    }

    pub(super) fn of(rules: &Rules, tensor: Option<MaskTensor>) -> Self {
        let Rules { window, chunk, key_lengths, .. } = *rules;
        Self {
            tensor,
            window,
            chunk,
            bottom_right: rules.bottom_right && rules.causal.is_none(),
            key_lengths,
        }
    }

    pub(super) fn set_rules(&self, options: &mut Options) {
        options.window = self.window.map(|(before, after)| [before as usize, after as usize]);
        options.chunk = self.chunk.map(|keys| keys as usize);
        options.diagonal = self.bottom_right.then_some(Causal::BottomRight);
        options.key_lengths = self.key_lengths;
    }

    fn add(&mut self, part: &str) -> Result<()> {
        let words: Vec<_> = part.split(':').map(str::trim).collect();
        let number = |word: &str, least: u32| {
            let parsed = super::spelling::count(word).ok().filter(|&number| number >= least);
            parsed.ok_or_else(|| {
                error!(Invalid, "mask `{part}` has `{word}`; give a whole number from {least} up")
            })
        };
        let (body, fill) = match words.as_slice() {
            [body @ .., "additive"] => (body, Fill::Additive),
            [body @ .., "min"] => (body, Fill::Min),
            ["bias"] => (&words[..], Fill::Additive),
            body => (body, Fill::Boolean),
        };
        let tensor = |pattern| Some(MaskTensor { pattern, fill });
        let repeated = match (body, fill) {
            (["none"], Fill::Boolean) => false,
            (["chunk", keys], Fill::Boolean) => self.chunk.replace(number(keys, 1)?).is_some(),
            (["bottom-right"], Fill::Boolean) => std::mem::replace(&mut self.bottom_right, true),
            (["key-lengths"], Fill::Boolean) => std::mem::replace(&mut self.key_lengths, true),
            (["window", width], Fill::Boolean) => self.window.replace((number(width, 1)? - 1, 0)).is_some(),
            (["window", before, after], Fill::Boolean) => {
                let side = |word: &str| if word == "all" { Ok(OPEN) } else { number(word, 0) };
                self.window.replace((side(before)?, side(after)?)).is_some()
            }
            _ => {
                let new = match body {
                    ["all-true"] => tensor(Pattern::AllTrue),
                    ["window-tensor", width] => tensor(Pattern::Window(number(width, 1)?)),
                    ["causal-tensor"] => tensor(Pattern::Causal),
                    ["padding"] => tensor(Pattern::Padding),
                    ["documents", count] => tensor(Pattern::Documents(number(count, 1)?)),
                    ["random"] => tensor(Pattern::Random),
                    ["bias"] if fill == Fill::Additive => tensor(Pattern::Bias),
                    _ => {
                        return Err(error!(
                            Invalid,
                            "unknown mask `{part}`; {}",
                            suggestion(part, Self::FORMS)
                        ));
                    }
                };
                std::mem::replace(&mut self.tensor, new).is_some()
            }
        };
        ensure!(
            !repeated,
            Invalid,
            "mask `{part}` is the second of its kind; give one tensor and each rule once"
        );
        Ok(())
    }
}

impl FromStr for Mask {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut mask = Self::default();
        text.to_lowercase().replace('_', "-").split('+').try_for_each(|part| mask.add(part.trim()))?;
        Ok(mask)
    }
}

impl fmt::Display for Mask {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let side = |keys: u32| if keys == OPEN { "all".to_owned() } else { keys.to_string() };
        let window = self.window.map(|(before, after)| match after {
            0 if before < OPEN => format!("window:{}", before + 1),
            _ => format!("window:{}:{}", side(before), side(after)),
        });
        let parts = [
            window,
            self.chunk.map(|keys| format!("chunk:{keys}")),
            self.bottom_right.then(|| "bottom-right".to_owned()),
            self.key_lengths.then(|| "key-lengths".to_owned()),
            self.tensor.map(|it| it.to_string()),
        ];
        let parts: Vec<_> = parts.into_iter().flatten().collect();
        formatter.pad(&if parts.is_empty() { "none".to_owned() } else { parts.join("+") })
    }
}

impl fmt::Display for MaskTensor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fill = match self.fill {
            Fill::Boolean => "",
            Fill::Additive => ":additive",
            Fill::Min => ":min",
        };
        match self.pattern {
            Pattern::AllTrue => write!(formatter, "all-true{fill}"),
            Pattern::Window(width) => write!(formatter, "window-tensor:{width}{fill}"),
            Pattern::Causal => write!(formatter, "causal-tensor{fill}"),
            Pattern::Padding => write!(formatter, "padding{fill}"),
            Pattern::Documents(count) => write!(formatter, "documents:{count}{fill}"),
            Pattern::Random => write!(formatter, "random{fill}"),
            Pattern::Bias => formatter.write_str("bias"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn masks_read_back_from_their_text() {
        for text in [
            "none",
            "window:8",
            "window:3:2+key-lengths",
            "window:all:4+bottom-right",
            "window:4:all",
            "chunk:64+padding",
            "documents:4:min",
            "padding:additive",
            "bias",
        ] {
            assert_eq!(text.parse::<Mask>().unwrap().to_string(), text);
        }
        assert_eq!("window:8".parse::<Mask>().unwrap().window, Some((7, 0)));
        assert_eq!("Random + Key_Lengths".parse::<Mask>().unwrap().to_string(), "key-lengths+random");
    }

    #[test]
    fn bad_masks_are_named() {
        for (text, words) in [
            ("paddng", "did you mean `padding`"),
            ("window", "did you mean `window:W`"),
            ("window:0", "from 1 up"),
            ("window:4:min", "unknown mask"),
            ("random+bias", "second of its kind"),
            ("", "expected one of"),
        ] {
            let message = text.parse::<Mask>().unwrap_err().to_string();
            assert!(message.contains(words), "{text}: {message}");
        }
    }
}
