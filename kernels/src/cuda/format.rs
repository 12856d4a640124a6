//! How the device stores a matrix's values. See `cuda/matrix.cuh` and `cuda/record.cuh`.

use super::compiler::Kernel;
use crate::Code;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format {
    /// `None` is bf16.
    pub code: Option<Code>,
    /// The columns that share a scale; `None` if a row has at most one.
    pub group: Option<usize>,
    /// Whether any group's scale has more bits than a bf16.
    pub fine_scales: bool,
    /// Whether four-bit codes are e2m1, with a byte for each scale.
    pub fp4: bool,
    /// What stands in the place of a group's scale, for weights that came in blocks.
    pub record: Option<Record>,
}

impl Format {
    pub fn bits(self) -> usize {
        match self.code {
            None => 16,
            Some(Code::Int8 | Code::Fp8) => 8,
            Some(Code::Int4) => 4,
        }
    }

    /// Of a group's scale.
    pub fn scale_bytes(self) -> usize {
        self.record.map_or(if self.fp4 { 1 } else { 4 }, Record::bytes)
    }

    /// Whether so many columns share a plain scale, which can then multiply their sum instead of every weight.
    pub fn has_one_scale_for(self, columns: usize) -> bool {
        self.record.is_none() && !self.fp4 && self.group.is_some_and(|group| group.is_multiple_of(columns))
    }

    /// The shared memory for one step of sixteen rows, with their scales.
    pub fn slot_bytes(self) -> usize {
        1024 + self.group.map_or(0, |group| 16 * self.scale_bytes() * self.step_columns().div_ceil(group))
    }

    /// The columns in 64 bytes.
    pub fn step_columns(self) -> usize {
        512 / self.bits()
    }

    /// Rows are padded to a multiple of this, and K is split at multiples of it.
    pub fn unit_columns(self) -> usize {
        if self.code.is_none() { 64 } else { 128 }
    }

    pub fn kernel(self, name: &'static str) -> Kernel {
        let format = match self.code {
            None => 0,
            Some(Code::Int8) => 1,
            Some(Code::Fp8) => 2,
            Some(Code::Int4) => 3 + usize::from(self.fp4),
        };
        let macros = [("FORMAT", format), ("GROUP", self.group.unwrap_or(0)), ("FINE_SCALES", self.fine_scales.into())];
        let kernel = Kernel::new(name).given(macros);
        match self.record {
            Some(record) => kernel.given(record.macros()),
            None => kernel.given([("FACTORS", 0)]),
        }
    }
}

/// `Factors` in `cuda/record.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Factors {
    Steps = 1,
    Halves,
    Floats,
    Minifloats,
}

/// What a row keeps for each step beside its codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    pub factors: Factors,
    /// The columns that share a scale.
    pub run: usize,
    pub minimums: bool,
    pub code_bits: usize,
}

impl Record {
    /// Holds any type, at twelve bits a weight.
    pub const WIDEST: Self = Self { factors: Factors::Floats, run: 16, minimums: true, code_bits: 8 };

    pub fn format(self) -> Format {
        let (code, group) = if self.code_bits == 8 { (Code::Int8, 64) } else { (Code::Int4, 128) };
        let fp4 = self.factors == Factors::Minifloats;
        Format { code: Some(code), group: Some(group), fine_scales: false, fp4, record: Some(self) }
    }

    pub fn macros(self) -> [(&'static str, usize); 4] {
        let Self { factors, run, minimums, code_bits } = self;
        [("FACTORS", factors as usize), ("RUN", run), ("MINIMUMS", minimums.into()), ("CODE_BITS", code_bits)]
    }

    pub fn bytes(self) -> usize {
        self.sent_bytes() + if matches!(self.code_bits, 5 | 6) { 16 * (self.code_bits - 4) } else { 0 }
    }

    /// All but the high bits, which `pack` takes from the codes.
    pub fn sent_bytes(self) -> usize {
        self.first_factor() + self.format().step_columns() / self.run * self.run_bytes()
    }

    pub fn first_factor(self) -> usize {
        if self.factors == Factors::Steps { 4 } else { 0 }
    }

    pub fn run_bytes(self) -> usize {
        let each = match self.factors {
            Factors::Steps | Factors::Minifloats => 1,
            Factors::Halves => 2,
            Factors::Floats => 4,
        };
        each * (1 + usize::from(self.minimums))
    }
}
