//! The sizes at which dispatch is asked what it would like for a kind.

use super::Part;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sizes {
    pub batch: u32,
    pub len_q: u32,
    pub len_k: u32,
    /// Whether all queries share a row of the mask, as under padding.
    pub has_one_mask_row: bool,
    /// Where the kind has both corners.
    pub is_from_top_left: bool,
}

impl Sizes {
    pub fn new(batch: u32, len_q: u32, len_k: u32) -> Self {
        Self { batch, len_q, len_k, has_one_mask_row: false, is_from_top_left: false }
    }
}

/// One length for each size of tile that covers a short sequence, and one that takes many tiles.
const TILE_LENGTHS: [u32; 5] = [12, 28, 60, 120, 2000];

pub fn of(part: &Part) -> Vec<Sizes> {
    let options = &part.kind.options;
    let mut probes = Vec::new();
    if part.has_single_steps {
        probes.extend(product(
            &[1, 4, 16, 48, 64, 80, 256],
            &[1],
            &[4000, 1500, 1000, 400, 100, 12, 32_000, 131_000],
        ));
    } else {
        let prompts = [4096, 2000, 1000, 512, 300, 200, 128, 100, 60, 28, 12, 4, 16_384];
        probes.extend(
            prompts.into_iter().flat_map(|length| product(&[1, 6, (1 << 16) / length], &[length], &[length])),
        );
        if options.mask.is_some() {
            probes.extend(probes.clone().into_iter().map(|it| Sizes { has_one_mask_row: true, ..it }));
        }
        probes.extend(product(&[1, 16, 256], &[2, 4, 8, 16, 32, 128], &[1000, 20_000]));
        probes.extend(product(&[1, 1024], &[2], &[2]));
        probes.extend(product(&[1, 5, 32], &[64, 180, 500, 4096], &[77, 2000, 100_000]));
        probes.extend(
            product(&[1, 32], &[1], &[100, 20_000])
                .into_iter()
                .map(|it| Sizes { is_from_top_left: true, ..it }),
        );
    }
    // These kernels shrink their tiles to either length by themselves, so no other can stand in.
    let has_scores = options.weights.is_some() || options.mask_grad.is_some();
    if options.backward || has_scores {
        let queries = if part.has_single_steps { &[1][..] } else { &TILE_LENGTHS };
        probes.extend(product(&[1, 256], queries, &TILE_LENGTHS));
        probes.extend(product(&[1], &[16_384], &TILE_LENGTHS).into_iter().filter(|_| !part.has_single_steps));
        if has_scores {
            probes.extend(product(&[1, 256], queries, &TILE_LENGTHS.map(|keys| keys + 1)));
        }
    }
    probes
}

fn product(batches: &[u32], queries: &[u32], keys: &[u32]) -> Vec<Sizes> {
    let lengths = keys.iter().flat_map(|&len_k| queries.iter().map(move |&len_q| (len_q, len_k)));
    lengths
        .flat_map(|(len_q, len_k)| batches.iter().map(move |&batch| Sizes::new(batch, len_q, len_k)))
        .collect()
}
