//! The types of GGUF tensors, and the names of the usual mixtures of them.

use std::fmt;

use warpline_kernels::{BlockType, Dtype};

const UNSUPPORTED: [(u32, &str); 13] = [
    (16, "IQ2_XXS"),
    (17, "IQ2_XS"),
    (18, "IQ3_XXS"),
    (19, "IQ1_S"),
    (21, "IQ3_S"),
    (22, "IQ2_S"),
    (29, "IQ1_M"),
    (34, "TQ1_0"),
    (35, "TQ2_0"),
    (40, "NVFP4"),
    (41, "Q1_0"),
    (42, "Q2_0"),
    (43, "F8_E4M3"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Plain(Dtype),
    Blocks(BlockType),
}

impl Kind {
    /// By ggml's number, or what is wrong with a tensor that has it.
    pub fn of(number: u32) -> Result<Self, String> {
        use BlockType::*;
        Ok(Self::Blocks(match number {
            0 => return Ok(Self::Plain(Dtype::F32)),
            1 => return Ok(Self::Plain(Dtype::F16)),
            30 => return Ok(Self::Plain(Dtype::Bf16)),
            2 => Q4_0,
            3 => Q4_1,
            6 => Q5_0,
            7 => Q5_1,
            8 => Q8_0,
            10 => Q2_K,
            11 => Q3_K,
            12 => Q4_K,
            13 => Q5_K,
            14 => Q6_K,
            20 => IQ4_NL,
            23 => IQ4_XS,
            39 => MXFP4,
            _ => {
                let name = UNSUPPORTED
                    .iter()
                    .find(|known| known.0 == number)
                    .map_or(number.to_string(), |known| known.1.into());
                let nearest = nearest_supported(&name).unwrap_or("Q4_K_M");
                return Err(format!("has type {name}, which is not supported\n  use the model's {nearest} file"));
            }
        }))
    }

    /// `None` if no tensor of this type can have the shape.
    pub fn bytes(self, shape: &[usize]) -> Option<usize> {
        let (&width, outer) = shape.split_last()?;
        let (weights, bytes) = match self {
            Self::Plain(dtype) => (1, dtype.size()),
            Self::Blocks(kind) => (kind.weights(), kind.bytes()),
        };
        let total = outer.iter().chain([&bytes]).try_fold(width / weights, |total, &size| total.checked_mul(size));
        total.filter(|&total| total > 0 && width.is_multiple_of(weights))
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain(dtype) => f.pad(&format!("{dtype:?}").to_uppercase()),
            Self::Blocks(kind) => write!(f, "{kind:?}"),
        }
    }
}

/// For a type of tensor or of file that is too small to be supported, the kind of file that comes closest.
pub(crate) fn nearest_supported(name: &str) -> Option<&'static str> {
    let starts =
        [("IQ1_", "Q2_K"), ("IQ2_", "Q2_K"), ("TQ", "Q2_K"), ("Q1_0", "Q2_K"), ("Q2_0", "Q2_K"), ("IQ3_", "Q3_K_S")];
    starts.into_iter().find(|(start, _)| name.to_uppercase().starts_with(start)).map(|(_, nearest)| nearest)
}

/// What `general.file_type` calls a quantized file.
pub(super) fn file_type(number: Option<u64>) -> &'static str {
    match number {
        Some(2) => "q4_0",
        Some(3) => "q4_1",
        Some(7) => "q8_0",
        Some(8) => "q5_0",
        Some(9) => "q5_1",
        Some(10) => "q2_k",
        Some(11) => "q3_k_s",
        Some(12) => "q3_k_m",
        Some(13) => "q3_k_l",
        Some(14) => "q4_k_s",
        Some(15) => "q4_k_m",
        Some(16) => "q5_k_s",
        Some(17) => "q5_k_m",
        Some(18) => "q6_k",
        Some(25) => "iq4_nl",
        Some(30) => "iq4_xs",
        Some(38) => "mxfp4",
        _ => "gguf",
    }
}
