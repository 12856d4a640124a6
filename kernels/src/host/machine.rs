//! What the operating system says about the processor and its memory.

use std::fs::read_to_string;

use crate::Memory;

/// Assumed where the system does not say.
const DEFAULT_MEMORY_BYTES: usize = 8 << 30;

fn field(path: &str, name: &str) -> Option<String> {
    let text = read_to_string(path).ok()?;
    let (_, value) = text.lines().find(|line| line.starts_with(name))?.split_once(':')?;
    Some(value.trim().to_owned())
}

pub fn processor_name() -> String {
    field("/proc/cpuinfo", "model name").unwrap_or_else(|| format!("{} CPU", std::env::consts::ARCH))
}

pub fn memory() -> Memory {
    let bytes = |name| {
        let kib = field("/proc/meminfo", name).and_then(|value| value.strip_suffix(" kB")?.parse::<usize>().ok());
        kib.map_or(DEFAULT_MEMORY_BYTES, |kib| kib << 10)
    };
    let container_limit = read_to_string("/sys/fs/cgroup/memory.max").ok().and_then(|text| text.trim().parse().ok());
    let total_bytes = bytes("MemTotal").min(container_limit.unwrap_or(usize::MAX));
    Memory { free_bytes: bytes("MemAvailable").min(total_bytes), total_bytes }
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
