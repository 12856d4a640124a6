//! What the operating system says about the processor and its memory.

use std::fs::read_to_string;

use crate::Memory;
use crate::meminfo::Meminfo;

/// Assumed where the system does not say.
const DEFAULT_MEMORY_BYTES: usize = 8 << 30;

pub fn processor_name() -> String {
    let text = read_to_string("/proc/cpuinfo").unwrap_or_default();
    let name = text.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    name.map_or_else(|| format!("{} CPU", std::env::consts::ARCH), |(_, name)| name.trim().to_owned())
}

pub fn memory() -> Memory {
    let machine = Meminfo::read("/proc/meminfo");
    let (free_bytes, total_bytes) = match machine.get("MemTotal") {
        0 => (DEFAULT_MEMORY_BYTES, DEFAULT_MEMORY_BYTES),
        total_bytes => (machine.get("MemAvailable"), total_bytes),
    };
    let limit = read_to_string("/sys/fs/cgroup/memory.max").ok().and_then(|text| text.trim().parse().ok());
    let limit = limit.unwrap_or(usize::MAX);
    let left = Meminfo::read("/sys/fs/cgroup/memory.stat").left_in_container(limit);
    Memory { free_bytes: free_bytes.min(left), total_bytes: total_bytes.min(limit) }
}

/// Asks for huge pages where `untouched` holds whole ones. They stream about a quarter faster.
pub fn prefer_huge_pages(untouched: &mut [u8]) {
    const HUGE_PAGE_BYTES: usize = 2 << 20;
    let skipped = untouched.as_ptr().align_offset(HUGE_PAGE_BYTES).min(untouched.len());
    let rest = &mut untouched[skipped..];
    // SAFETY: the range lies in the slice, and the advice changes no contents. A refusal only costs speed.
    unsafe {
        libc::madvise(rest.as_mut_ptr().cast(), rest.len() / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES, libc::MADV_HUGEPAGE)
    };
}
