//! The values of a config, or of one nested in it, with errors that name their keys.

use serde_json::{Map, Value};

use crate::{
    error::{Error, Result, error},
    problem::DType,
};

#[derive(Clone)]
pub struct Config<'a> {
    values: &'a Map<String, Value>,
    /// The keys that lead to it, each with its dot.
    path: String,
    /// What its family has for a key that is left out, as nested configs do with their defaults.
    defaults: &'static [(&'static str, u32)],
}

impl<'a> Config<'a> {
    pub fn new(value: &'a Value) -> Result<Self> {
        let values = value
            .as_object()
            .ok_or_else(|| error!(File, "it is no JSON object; give the model's config.json"))?;
        Ok(Self { values, path: String::new(), defaults: &[] })
    }

    pub fn with_defaults(&self, defaults: &'static [(&'static str, u32)]) -> Self {
        Self { defaults, ..self.clone() }
    }

    pub fn part(&self, key: &str) -> Option<Result<Self>> {
        let values = self.get(key)?.as_object().ok_or_else(|| self.misfit(key, "an object"));
        Some(values.map(|values| Self { values, path: format!("{}{key}.", self.path), defaults: &[] }))
    }

    /// Empty if it has none.
    pub fn model_type(&self) -> &'a str {
        self.get("model_type").and_then(Value::as_str).unwrap_or_default()
    }

    /// Any but Q's are those of quantised weights, and say nothing of attention.
    pub fn dtype(&self) -> Option<DType> {
        let name = self.get("dtype").or(self.get("torch_dtype"))?.as_str()?;
        name.parse().ok().filter(|it: &DType| it.is_half() || *it == DType::F32)
    }

    /// `None` for null too.
    pub fn get(&self, key: &str) -> Option<&'a Value> {
        self.values.get(key).filter(|value| !value.is_null())
    }

    pub fn has(&self, key: &str) -> bool {
        self.values.contains_key(key)
    }

    /// A key that is null has none.
    fn default_of(&self, key: &str) -> Option<u32> {
        self.defaults.iter().find(|it| it.0 == key && !self.has(key)).map(|it| it.1)
    }

    pub fn count_if_any(&self, key: &str) -> Result<Option<u32>> {
        let Some(value) = self.get(key) else {
            return Ok(self.default_of(key));
        };
        let count = value.as_u64().filter(|&it| it <= 1 << 29);
        count.map(|it| Some(it as u32)).ok_or_else(|| self.misfit(key, "a whole number up to 2^29"))
    }

    /// That of the first of the keys that it has.
    pub fn size_if_any(&self, keys: &[&str]) -> Result<Option<u32>> {
        for key in keys {
            match self.count_if_any(key)? {
                Some(0) => return Err(self.misfit(key, "1 or more")),
                Some(size) => return Ok(Some(size)),
                None => {}
            }
        }
        Ok(None)
    }

    pub fn size(&self, keys: &[&str]) -> Result<u32> {
        self.size_if_any(keys)?.ok_or_else(|| self.missing(keys[0]))
    }

    pub fn number(&self, key: &str) -> Result<Option<f64>> {
        let number = self.get(key).map(|value| value.as_f64().ok_or_else(|| self.misfit(key, "a number")));
        Ok(number.transpose()?.or(self.default_of(key).map(f64::from)))
    }

    pub fn flag(&self, key: &str, default: bool) -> Result<bool> {
        self.get(key)
            .map_or(Ok(default), |value| value.as_bool().ok_or_else(|| self.misfit(key, "true or false")))
    }

    pub fn list(&self, key: &str) -> Result<Option<&'a [Value]>> {
        self.get(key)
            .map(|value| value.as_array().map(Vec::as_slice).ok_or_else(|| self.misfit(key, "a list")))
            .transpose()
    }

    pub fn missing(&self, key: &str) -> Error {
        error!(Invalid, "it has no `{}{key}`; save the config with transformers, or add that key", self.path)
    }

    fn misfit(&self, key: &str, wanted: &str) -> Error {
        error!(Invalid, "`{}{key}` is {}; it must be {wanted}", self.path, self.values[key])
    }

    /// For a value whose attention is not known.
    pub fn unknown(&self, key: &str, value: impl std::fmt::Display) -> Error {
        error!(
            Unsupported,
            "the attention of `{}{key}` {value} is not known for certain; record the program's own calls with \
             `sdpa-tune run --record shapes.toml`, and tune those with --suite",
            self.path
        )
    }
}
