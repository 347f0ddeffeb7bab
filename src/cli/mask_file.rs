//! A user's own mask tensor, from a safetensors file.

use safetensors::{Dtype, SafeTensors};

use crate::{
    error::{Result, ensure, error, suggestion},
    files,
    problem::{DType, Layout},
    verify::HostTensor,
    workload::Outline,
};

const EXTENSION: &str = ".safetensors";
const MAX_BYTES: u64 = 16 << 30;

pub fn is_file_name(mask_part: &str) -> bool {
    mask_part.contains(EXTENSION)
}

/// `spelling` is `FILE.safetensors`, or `FILE.safetensors:TENSOR` where the file holds several.
pub fn read(spelling: &str, workload: &Outline) -> Result<HostTensor> {
    let (path, name) = match spelling.split_once(&format!("{EXTENSION}:")) {
        Some((stem, name)) => (format!("{stem}{EXTENSION}"), Some(name)),
        None => (spelling.to_owned(), None),
    };
    let bytes = files::read_limited(path.as_ref(), MAX_BYTES)?;
    parse(&bytes, name, workload).map_err(|cause| error!(File, "{path}: {cause}"))
}

fn parse(bytes: &[u8], name: Option<&str>, workload: &Outline) -> Result<HostTensor> {
    let file =
        SafeTensors::deserialize(bytes).map_err(|cause| error!(File, "not a safetensors file: {cause}"))?;
    let mut names = file.names();
    names.sort_unstable();
    let name = match (name, &names[..]) {
        (Some(name), _) | (None, &[name]) => name,
        (None, _) => {
            return Err(error!(File, "it holds the tensors {names:?}; name one, as in FILE{EXTENSION}:NAME"));
        }
    };
    let tensor =
        file.tensor(name).map_err(|_| error!(File, "no tensor `{name}`; {}", suggestion(name, &names)))?;

    let dtype = match (tensor.dtype(), workload.dtype) {
        (Dtype::BOOL, _) => DType::Bool,
        (Dtype::F32, _) => DType::F32,
        (Dtype::F16, own @ DType::F16) | (Dtype::BF16, own @ DType::Bf16) => own,
        (other, own) => {
            return Err(error!(File, "`{name}` is {other:?} and Q is {own}; save it as bool, fp32 or {own}"));
        }
    };
    let (shape, full) = (tensor.shape(), [workload.batch, workload.heads, workload.len_q, workload.len_k]);
    let fits =
        shape.iter().rev().zip(full.iter().rev()).all(|(&size, &full)| size == 1 || size == full as usize);
    ensure!(
        shape.len() <= 4 && fits,
        File,
        "`{name}` of shape {shape:?} does not broadcast to {full:?}; set --batch, --heads, --len-q and --len-k to match"
    );
    let (mut strides, mut stride) = ([0; 4], 1);
    for (axis, &size) in (0..4).rev().zip(shape.iter().rev()).filter(|&(_, &size)| size > 1) {
        strides[axis] = stride;
        stride *= size as u64;
    }
    Ok(HostTensor::from_bytes(Layout::new(dtype, full, strides, 16), tensor.data().to_vec()))
}

#[cfg(test)]
mod tests {
    use safetensors::tensor::TensorView;

    use super::*;

    fn file(tensors: &[(&str, Dtype, &[usize])]) -> Vec<u8> {
        let bytes: Vec<u8> = (0..=255).map(|at| u8::from(at % 5 < 2 + at / 5)).collect();
        let views = tensors.iter().map(|&(name, dtype, shape)| {
            let size = shape.iter().product::<usize>() * dtype.bitsize() / 8;
            (name, TensorView::new(dtype, shape.to_vec(), &bytes[..size]).unwrap())
        });
        safetensors::serialize(views, None).unwrap()
    }

    fn workload() -> Outline {
        Outline { len_k: 5, ..Outline::new(DType::Bf16, [2, 4, 3, 8]) }
    }

    #[test]
    fn a_mask_broadcasts_from_its_last_axes() {
        let bytes = file(&[("rows", Dtype::BOOL, &[3, 5]), ("padding", Dtype::BOOL, &[2, 1, 1, 5])]);
        let row = |name, row| parse(&bytes, Some(name), &workload()).unwrap().row(row, 5);
        assert_eq!(row("rows", [1, 3, 2]), [1.0, 1.0, 1.0, 1.0, 0.0]);
        assert_eq!(row("padding", [1, 3, 2]), [1.0, 1.0, 1.0, 0.0, 0.0]);
    }

    #[test]
    fn what_does_not_fit_is_named() {
        let whole = file(&[("mask", Dtype::BOOL, &[3, 5])]);
        for (bytes, name, words) in [
            (file(&[("mask", Dtype::BOOL, &[5, 3])]), None, "[5, 3] does not broadcast to [2, 4, 3, 5]"),
            (file(&[("mask", Dtype::BOOL, &[1, 1, 1, 3, 5])]), None, "does not broadcast"),
            (file(&[("mask", Dtype::F16, &[3, 5])]), None, "is F16 and Q is bf16"),
            (file(&[("a", Dtype::BOOL, &[5]), ("b", Dtype::BOOL, &[5])]), None, "name one"),
            (whole.clone(), Some("msk"), "did you mean `mask`"),
            (whole[..whole.len() - 1].to_vec(), None, "not a safetensors file"),
        ] {
            let message = parse(&bytes, name, &workload()).unwrap_err().to_string();
            assert!(message.contains(words), "{message}");
        }
    }
}
