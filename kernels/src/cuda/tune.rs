//! Overrides of tile choices, for sweeps.
use std::cell::RefCell;
use std::collections::HashMap;

use super::compiler::Kernel;
use super::matrix::Shape;

thread_local! { pub static KNOBS: RefCell<HashMap<String, usize>> = RefCell::default(); }

pub fn get(name: &str, default: usize) -> usize {
    KNOBS.with_borrow(|knobs| if knobs.is_empty() { default } else { knobs.get(name).copied().unwrap_or(default) })
}

pub fn of(shape: Shape, name: &str, default: usize) -> usize {
    if KNOBS.with_borrow(HashMap::is_empty) {
        return default;
    }
    get(&format!("{name}@{}x{}", shape.rows, shape.columns), get(name, default))
}

pub fn report(kernel: &Kernel, log: &str, code: &[u8]) {
    if let Ok(folder) = std::env::var("WARPLINE_DUMP") {
        let name = kernel.to_string().replace(' ', "_");
        let _ = std::fs::write(format!("{folder}/{name}.cubin"), code);
        let _ = std::fs::write(format!("{folder}/{name}.log"), log);
    }
}

