//! A model's attention, from its `config.json` as transformers writes it, and the workloads that stand for it.

mod config;
mod families;
mod layers;
mod shapes;
#[cfg(test)]
mod tests;

use std::path::Path;

use config::Config;
pub use layers::Layers;
pub use shapes::Usage;

use super::{Grid, Workload, suite};
use crate::{
    error::{Result, error},
    files,
    problem::DType,
};

const MAX_BYTES: u64 = 16 << 20;

#[derive(Debug)]
pub struct Model {
    /// Its `model_type`.
    pub name: String,
    pub dtype: Option<DType>,
    pub layers: Vec<Layers>,
    /// How many of those are the text model's. The others are its towers'.
    text_layers: usize,
    /// The parts that it has and whose attention is not known.
    pub left_out: Vec<String>,
}

impl Model {
    /// `path` is the file, or the model's folder.
    pub fn read(path: &Path) -> Result<Self> {
        let path = if path.is_dir() { &path.join("config.json") } else { path };
        let name = path.display().to_string();
        let bytes = files::read_limited(path, MAX_BYTES)?;
        Self::parse(files::as_utf8(&bytes, &name)?).map_err(|cause| cause.about(name))
    }

    fn parse(text: &str) -> Result<Self> {
        let value = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|cause| error!(File, "{cause}; give the model's config.json"))?;
        let whole = Config::new(&value)?;
        let text =
            ["text_config", "llm_config", "language_config"].into_iter().find_map(|key| whole.part(key));
        let text = text.filter(|_| families::MULTIMODAL.contains(&whole.model_type()));
        let text = text.transpose()?.unwrap_or_else(|| whole.clone());
        let (mut layers, mut left_out) = (families::layers_of(&text)?, Vec::new());
        let text_layers = layers.len();
        for key in ["vision_config", "audio_config"] {
            match whole.part(key).map(|tower| families::layers_of(&tower?)) {
                Some(Ok(own)) => layers.extend(own),
                Some(Err(_)) => left_out.push(key.to_owned()),
                None => {}
            }
        }
        let dtype = whole.dtype().or(text.dtype());
        Ok(Self { name: whole.model_type().to_owned(), dtype, layers, text_layers, left_out })
    }

    /// What each of so many GPUs has of it under tensor parallelism. A tower that they cannot share is whole on each.
    pub fn sharded(mut self, gpus: u32) -> Result<Self> {
        for (place, layers) in self.layers.iter_mut().enumerate() {
            match layers.sharded(gpus) {
                Ok(share) => *layers = share,
                Err(cause) if place < self.text_layers => return Err(cause),
                Err(_) => {}
            }
        }
        Ok(self)
    }

    pub fn workloads(&self, usage: &Usage) -> Result<Vec<Workload>> {
        let tables = self.layers.iter().flat_map(|layers| shapes::tables_of(layers, usage));
        let of_table = |keys: String| files::parse_toml::<Grid>(&keys, "its shapes", || 1)?.workloads();
        let workloads =
            tables.map(of_table).collect::<Result<Vec<_>>>().map_err(|cause| cause.about(&self.name))?;
        Ok(suite::distinct(workloads.concat()))
    }
}
