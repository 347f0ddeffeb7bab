//! Writes a launch's kernel as one self-contained CUDA source.

use std::{collections::HashSet, sync::LazyLock};

use include_dir::{Dir, include_dir};
use serde::Serialize;
use tera::{Context, Tera};

use crate::{
    error::{Result, error},
    plan::{Constant, Launch},
    problem::DType,
};

static TEMPLATES: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/templates");

/// The embedded templates as (name, text), sorted by name.
pub fn templates() -> Vec<(&'static str, &'static str)> {
    let files = TEMPLATES.files().chain(TEMPLATES.dirs().flat_map(Dir::files));
    let mut found: Vec<_> = files.filter_map(|file| file.path().to_str().zip(file.contents_utf8())).collect();
    found.sort_unstable();
    found
}

/// The CUDA source of the launch's kernel.
pub fn render(launch: &Launch) -> Result<String> {
    static RENDERER: LazyLock<Result<Renderer>> = LazyLock::new(|| Renderer::new(templates()));
    RENDERER.as_ref().map_err(Clone::clone)?.render(launch)
}

pub struct Renderer(Tera);

/// A constant, a type alias or a struct field.
#[derive(Serialize)]
struct Declaration {
    name: &'static str,
    kind: &'static str,
    /// Of a field, its extent if it is an array.
    value: String,
}

impl Renderer {
    pub fn new<'a>(templates: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<Self> {
        let mut tera = Tera::new();
        tera.add_raw_templates(templates.into_iter().map(|(name, text)| (name, as_tera(text))))
            .map_err(|cause| error!(Compile, "a kernel template does not parse: {cause}"))?;
        Ok(Self(tera))
    }

    pub fn render(&self, launch: &Launch) -> Result<String> {
        let (context, mut included, mut source) = (context(launch), HashSet::new(), String::new());
        for name in ["prelude.cuh", &format!("kernels/{}.cu", launch.kernel.name)] {
            self.append(name, &context, &mut included, &mut source)?;
        }
        Ok(source)
    }

    /// Renders a template, with each header in place of the first `#include` that names it.
    fn append(
        &self,
        name: &str,
        context: &Context,
        included: &mut HashSet<String>,
        source: &mut String,
    ) -> Result<()> {
        let text = self.0.render(name, context);
        let text = text.map_err(|cause| error!(Compile, "the template {name} does not render: {cause}"))?;
        for line in text.lines().chain([""]) {
            match line.strip_prefix("#include \"").and_then(|rest| rest.strip_suffix('"')) {
                Some(header) if included.insert(header.to_owned()) => {
                    self.append(header, context, included, source)?;
                }
                Some(_) => {}
                None if line.is_empty() && source.ends_with("\n\n") => {}
                None => source.extend([line, "\n"]),
            }
        }
        Ok(())
    }
}

/// Templates see each constant by its name, and all but code as a list to declare.
fn context(launch: &Launch) -> Context {
    let kernel = &launch.kernel;
    let geometry = [("ARCH", kernel.arch.number().into()), ("THREADS", kernel.threads.into())];
    let mut context = Context::new();
    let mut constants = Vec::new();
    for &(name, constant) in geometry.iter().chain(&kernel.constants) {
        let (kind, value) = match constant {
            Constant::Int(number) => {
                context.insert(name, &number);
                ("int", number.to_string())
            }
            Constant::Bool(on) => {
                context.insert(name, &on);
                ("bool", on.to_string())
            }
            Constant::Code(code) => {
                context.insert(name, code.as_str());
                continue;
            }
            Constant::Type(dtype) => {
                context.insert(name, type_name(dtype));
                ("type", type_name(dtype).to_owned())
            }
        };
        constants.push(Declaration { name, kind, value });
    }
    let fields = launch.params.0.chunk_by(|one, next| one.0 == next.0).map(|elements| {
        let extent = if elements.len() > 1 { format!("[{}]", elements.len()) } else { String::new() };
        Declaration { name: elements[0].0, kind: elements[0].1.type_name(), value: extent }
    });
    context.insert("constants", &constants);
    context.insert("fields", &fields.collect::<Vec<_>>());
    context
}

pub(crate) fn type_name(dtype: DType) -> &'static str {
    match dtype {
        DType::F16 => "F16",
        DType::Bf16 => "Bf16",
        DType::F32 => "F32",
        DType::F8E4M3 => "E4M3",
        DType::F8E5M2 => "E5M2",
        DType::Bool => "Bool",
        DType::I32 => "int",
        DType::I64 => "i64",
        DType::U64 => "u64",
    }
}

/// Undoes what hides Tera's tags from clang-format: a comment around a tag that has its line to itself,
/// and `clang-format off` and `on` around others.
fn as_tera(text: &str) -> String {
    let unhidden = text.split_inclusive('\n').map(|line| match line.trim().strip_prefix("// ") {
        Some(tag) if tag.starts_with("{%") => tag,
        Some("clang-format off" | "clang-format on") => "",
        _ => line,
    });
    unhidden.collect()
}
