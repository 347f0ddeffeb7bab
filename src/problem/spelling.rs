//! A call as one inline table of TOML, as suites, bundles and `bundle --call` have it.

use std::{collections::BTreeMap, fmt, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};

use super::{Call, Operand, Options, Problem};
use crate::{
    error::{Error, Result, error},
    files::toml_complaint,
};

impl Serialize for Call {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Spelled<'a> {
            #[serde(flatten)]
            options: &'a Options,
            #[serde(skip_serializing_if = "BTreeMap::is_empty")]
            strides: BTreeMap<&'a str, &'a [usize; 4]>,
            #[serde(skip_serializing_if = "BTreeMap::is_empty")]
            alignment: BTreeMap<&'a str, &'a usize>,
            #[serde(skip_serializing_if = "BTreeMap::is_empty")]
            batch_axes: BTreeMap<&'a str, &'a Vec<[usize; 2]>>,
        }
        fn by_name<T>(values: &BTreeMap<Operand, T>) -> BTreeMap<&str, &T> {
            values.iter().map(|(operand, value)| (operand.name(), value)).collect()
        }
        let Self { options, strides, alignment, batch_axes } = self;
        let (strides, alignment, batch_axes) = (by_name(strides), by_name(alignment), by_name(batch_axes));
        Spelled { options, strides, alignment, batch_axes }.serialize(serializer)
    }
}

/// Flattening would let unknown keys pass, so the tables are taken out first.
impl<'de> Deserialize<'de> for Call {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut table = toml::Table::deserialize(deserializer)?;
        let mut take = |key| table.remove(key).unwrap_or_else(|| toml::Table::new().into());
        let (strides, alignment, batch_axes) = (take("strides"), take("alignment"), take("batch_axes"));
        let read = || {
            Ok(Self {
                options: table.try_into()?,
                strides: strides.try_into()?,
                alignment: alignment.try_into()?,
                batch_axes: batch_axes.try_into()?,
            })
        };
        read().map_err(|cause: toml::de::Error| match cause.message() {
            unknown if unknown.starts_with("unknown field") => {
                D::Error::custom(format_args!("{}, `strides`, `alignment`, `batch_axes`", unknown.trim_end()))
            }
            other => D::Error::custom(other),
        })
    }
}

impl<'de> Deserialize<'de> for Operand {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::named(&String::deserialize(deserializer)?).map_err(D::Error::custom)
    }
}

/// The call, as `sdpa-tune bundle --call` takes it. The text has no `'`.
// A prepared mask or schedule is left out: the kernels of the plain call include its own.
impl fmt::Display for Problem {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut call, mut text) = (self.call(), String::new());
        (call.options.mask_prepared, call.options.schedule) = (false, false);
        call.serialize(toml::ser::ValueSerializer::new(&mut text)).map_err(|_| fmt::Error)?;
        formatter.pad(&text)
    }
}

/// Reads what `Display` writes.
impl FromStr for Problem {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let call = toml::de::ValueDeserializer::parse(text.trim()).and_then(Call::deserialize);
        call.map_err(|cause| error!(Invalid, "cannot read the call `{text}`: {}", toml_complaint(&cause)))?
            .build()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::problem::{Causal, DType, Weights};

    #[test]
    fn every_part_of_a_problem_reads_back() {
        let plain = Problem::builder(DType::Bf16, [2, 6, 5, 8]);
        assert_eq!(plain.build().unwrap().to_string(), r#"{ dtype = "bf16", shape = [2, 6, 5, 8] }"#);
        let odd = plain.heads_k_and_v(2, 3).len_k(7).head_dim_v(4).scale(-0.3).softcap(1e30).dropout(0.1);
        let odd = odd.causal(Causal::BottomRight).window(3, 1).key_lengths().weights(Weights::Averaged);
        let odd = odd.mask(DType::F32).strides(Operand::Mask, [0, 0, 9, 1]).alignment(Operand::V, 2);
        let backward = odd.clone().backward().deterministic().mask_grad([1, 1, 5, 7]);
        let backward = backward.strides(Operand::OutGrad, [0; 4]);
        for builder in [&odd, &backward, &odd.clone().allow_lowp_kv(DType::F8E5M2, 0.7, 3.0)] {
            let problem = builder.build().unwrap();
            assert_eq!(problem.to_string().parse::<Problem>().unwrap(), problem);
            assert!(!problem.to_string().contains(['\'', '\n']));
        }
        assert_eq!(backward.build().unwrap().forward().unwrap(), odd.build().unwrap());
    }

    #[test]
    fn batch_axes_are_spelled_only_where_no_stride_will_do() {
        let with =
            |axes| Problem::builder(DType::F16, [6, 1, 1, 8]).batch_axes(Operand::K, axes).build().unwrap();
        assert_eq!(with(&[[2, 24], [3, 8]]).to_string(), r#"{ dtype = "fp16", shape = [6, 1, 1, 8] }"#);
        let nested = with(&[[2, 0], [1, 5], [3, 8]]);
        assert!(nested.to_string().ends_with("batch_axes = { k = [[2, 0], [3, 8]] } }"), "{nested}");
        assert_eq!(nested.to_string().parse::<Problem>().unwrap(), nested);
    }

    #[test]
    fn an_open_side_is_spelled_as_all() {
        let open = Problem::builder(DType::F16, [1; 4]).window(usize::MAX, 3).diagonal(Causal::BottomRight);
        let text =
            r#"{ dtype = "fp16", shape = [1, 1, 1, 1], diagonal = "bottom-right", window = ["all", 3] }"#;
        assert_eq!(open.build().unwrap().to_string(), text);
        assert_eq!(text.parse::<Problem>().unwrap(), open.build().unwrap());
    }

    #[test]
    fn mistakes_are_named() {
        for (rest, words) in [
            ("casual = 'top-left'", "did you mean `causal`"),
            ("causal = 'top-lift'", "did you mean `top-left`"),
            ("strides = { ou = [0, 0, 0, 0] }", "did you mean `out`"),
            ("stride = { out = [0, 0, 0, 0] }", "did you mean `strides`"),
            ("heads_k = 4", "K has 4"),
            ("len_k = -1", "cannot read the call"),
            ("len_k = 9223372036854775807", "within 2^29"),
        ] {
            let refusal =
                format!("{{ dtype = 'bf16', shape = [2, 6, 5, 8], {rest} }}").parse::<Problem>().unwrap_err();
            assert!(refusal.to_string().contains(words), "{refusal}");
        }
    }
}
