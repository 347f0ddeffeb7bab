//! GPUs by name, as people type it and as `nvidia-smi` prints it.

use super::{Arch, Target};

/// An architecture, and the SM count of each of its products.
const PRODUCTS: &[(u32, &[(&str, u32)])] = &[
    (80, &[("A100", 108), ("A800", 108), ("A30", 56)]),
    (86, &[("A10", 72), ("A10G", 80), ("A40", 84), ("A16", 10), ("A2", 10)]),
    (86, &[("A6000", 84), ("A5000", 64), ("A4500", 56), ("A4000", 48)]),
    (86, &[("3090", 82), ("3090 TI", 84), ("3080", 68), ("3080 TI", 80), ("3070", 46), ("3060", 28)]),
    (87, &[("ORIN", 16)]),
    (89, &[("L40S", 142), ("L40", 142), ("L20", 92), ("L4", 58)]),
    (89, &[("6000 ADA", 142), ("5000 ADA", 100), ("4000 ADA", 48)]),
    (89, &[("4090", 128), ("4090 D", 114), ("4080", 76), ("4080 SUPER", 80), ("4070", 46), ("4060", 24)]),
    (90, &[("H100", 132), ("H100 PCIE", 114), ("H800", 132), ("H800 PCIE", 114)]),
    (90, &[("H200", 132), ("GH200", 132), ("H20", 78)]),
    (100, &[("B200", 148), ("B100", 148), ("GB200", 152), ("B300", 148), ("GB300", 152)]),
    (110, &[("THOR", 20)]),
    (120, &[("5090", 170), ("5080", 84), ("5070", 48), ("5070 TI", 70), ("PRO 6000", 188), ("GB10", 48)]),
];

#[derive(Clone, Debug, PartialEq)]
pub struct Product {
    /// One that is known only by its series has its architecture's usual SM count.
    pub target: Target,
    /// What the driver's name for such a GPU has, in capitals.
    words: Vec<String>,
}

impl Product {
    pub fn named(name: &str) -> Option<Self> {
        let words = words_of(name);
        let all = PRODUCTS
            .iter()
            .flat_map(|&(arch, names)| names.iter().map(move |&(name, sms)| (arch, name, sms)));
        let known = all.filter(|(_, name, _)| has_phrase(&words, name)).max_by_key(|(_, name, _)| name.len());
        let Some((arch, product, sm_count)) = known else {
            return Some(Self { target: Target::typical(Arch(arch_of_series(&words)?)), words });
        };
        let target =
            Target { arch: Arch(arch), sm_count: sm_count_of_slice(&words, Arch(arch)).unwrap_or(sm_count) };
        // The driver's own name tells one model of a product from another.
        let is_whole = name.trim_start().to_uppercase().starts_with("NVIDIA");
        Some(Self { target, words: if is_whole { words } else { words_of(product) } })
    }

    pub fn describes(&self, device_name: &str) -> bool {
        has_phrase(&words_of(device_name), &self.words.join(" "))
    }
}

fn words_of(name: &str) -> Vec<String> {
    let name = name.to_uppercase().replace("RTX", " ");
    let words = name.split(|letter: char| !letter.is_ascii_alphanumeric());
    words.filter(|word| !["", "NVIDIA", "GEFORCE", "TESLA"].contains(word)).map(str::to_owned).collect()
}

/// Whether some neighbours among the words spell it, however they are spaced.
fn has_phrase(words: &[String], phrase: &str) -> bool {
    let phrase = phrase.replace(' ', "");
    (1..=words.len()).any(|count| words.windows(count).any(|run| run.concat() == phrase))
}

fn arch_of_series(words: &[String]) -> Option<u32> {
    let is_number = |digits: &str| digits.len() == 4 && digits.parse::<u32>().is_ok();
    let of_word = |word: &String| match word.as_str() {
        "ADA" => Some(89),
        "BLACKWELL" => Some(120),
        _ if word.strip_prefix('A').is_some_and(is_number) => Some(86),
        // Round numbers are those of workstation cards, of any generation.
        _ if !is_number(word) || word.ends_with("00") => None,
        _ => {
            [("30", 86), ("40", 89), ("50", 120)].into_iter().find(|it| word.starts_with(it.0)).map(|it| it.1)
        }
    };
    words.iter().find_map(of_word)
}

/// About that of a part such as `MIG 3g.40gb`.
fn sm_count_of_slice(words: &[String], arch: Arch) -> Option<u32> {
    let profile = words.iter().skip_while(|word| *word != "MIG").nth(1)?;
    let sevenths: u32 = profile.strip_suffix('G')?.parse().ok().filter(|it| (1..7).contains(it))?;
    Some(sevenths * if arch < Arch::SM_90 { 14 } else { 16 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_gives_the_architecture_and_the_sm_count() {
        for (name, arch, sm_count) in [
            ("NVIDIA H100 80GB HBM3", 90, 132),
            ("NVIDIA H100 PCIe", 90, 114),
            ("NVIDIA H100 80GB HBM3 MIG 2g.20gb", 90, 32),
            ("NVIDIA A100-SXM4-80GB", 80, 108),
            ("h20", 90, 78),
            ("L4", 89, 58),
            ("A10G", 86, 80),
            ("B300", 100, 148),
            ("rtx4090", 89, 128),
            ("NVIDIA GeForce RTX 4090", 89, 128),
            ("NVIDIA RTX 6000 Ada Generation", 89, 142),
            ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 120, 188),
            ("NVIDIA RTX A2000", 86, 72),
            ("NVIDIA GeForce RTX 5060", 120, 170),
        ] {
            assert_eq!(Product::named(name).unwrap().target, Target { arch: Arch(arch), sm_count }, "{name}");
        }
        for name in ["Tesla T4", "Quadro RTX 5000", "NVIDIA GeForce RTX 2080 Ti", "sm_90", ""] {
            assert_eq!(Product::named(name), None, "{name}");
        }
    }
}
