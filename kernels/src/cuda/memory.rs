//! How much of a card's memory is free.
//!
//! Where Linux manages that memory, the driver counts the page cache in it as used, although Linux gives it up on
//! demand. Reading a checkpoint fills that cache, so it would cost the KV cache the size of the weights again.

use std::fs::read_to_string;

use cudarc::driver::sys::CUdevice_attribute as Attribute;

use super::driver::call;
use crate::{Memory, Result};

/// Of the card whose context is current on this thread.
pub fn of_current_card() -> Result<Memory> {
    let (mut free_bytes, mut total_bytes, mut device) = (0, 0, 0);
    // SAFETY: the results outlive the calls.
    unsafe { call!(cuMemGetInfo_v2(&mut free_bytes, &mut total_bytes)).and(call!(cuCtxGetDevice(&mut device))) }?;
    let attribute = |attribute| {
        let mut value = 0;
        // SAFETY: `value` outlives the call.
        unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, device)) }.ok().map(|()| value)
    };
    let meminfo = |path: &str| Meminfo(read_to_string(path).unwrap_or_default());
    if attribute(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED) == Some(1) {
        free_bytes = free_bytes.max(meminfo("/proc/meminfo").available_to_integrated_card());
    } else if attribute(Attribute::CU_DEVICE_ATTRIBUTE_NUMA_CONFIG) == Some(1)
        && let Some(node) = attribute(Attribute::CU_DEVICE_ATTRIBUTE_NUMA_ID)
    {
        // A GH200's memory is its own, but Linux may use it as a node. The host's other nodes are of no use to it.
        free_bytes += meminfo(&format!("/sys/devices/system/node/node{node}/meminfo")).clean_page_cache();
    }
    Ok(Memory { free_bytes: free_bytes.min(total_bytes), total_bytes })
}

/// Linux's account of the machine's memory, or of one node's.
struct Meminfo(String);

impl Meminfo {
    /// Bytes, or a count if the line has no unit. Zero if there is no such line.
    fn get(&self, name: &str) -> usize {
        let value = |line: &str| {
            let mut words = line.split_whitespace().skip_while(|word| word.strip_suffix(':') != Some(name)).skip(1);
            let number: usize = words.next()?.parse().ok()?;
            Some(if words.next() == Some("kB") { number << 10 } else { number })
        };
        self.0.lines().find_map(value).unwrap_or(0)
    }

    /// As NVIDIA advises for DGX Spark, but without swap: a KV cache is not worth swapping other programs out for.
    fn available_to_integrated_card(&self) -> usize {
        match self.get("HugePages_Total") {
            0 => self.get("MemAvailable"),
            _ => self.get("HugePages_Free") * self.get("Hugepagesize"),
        }
    }

    fn clean_page_cache(&self) -> usize {
        (self.get("Active(file)") + self.get("Inactive(file)"))
            .saturating_sub(self.get("Dirty") + self.get("Writeback"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_integrated_card_has_what_linux_can_free_or_else_the_huge_pages() {
        let machine = |huge_pages: usize| {
            Meminfo(format!(
                "MemTotal: 9000 kB\nMemFree: 100 kB\nMemAvailable:    7000 kB\nSwapFree: 500 kB\n\
                 HugePages_Total:   {huge_pages}\nHugePages_Free:    3\nHugepagesize:    2048 kB\n"
            ))
        };
        assert_eq!(machine(0).available_to_integrated_card(), 7000 << 10);
        assert_eq!(machine(4).available_to_integrated_card(), 6 << 20);
        assert_eq!(Meminfo(String::new()).available_to_integrated_card(), 0);
    }

    #[test]
    fn of_a_node_s_pages_only_clean_ones_of_files_count() {
        let node = "\nNode 1 Active:  900 kB\nNode 1 Active(file):  400 kB\nNode 1 Inactive(file): 300 kB\n\
                    Node 1 Dirty: 20 kB\nNode 1 WritebackTmp: 7 kB\nNode 1 Writeback: 10 kB\nNode 1 Shmem: 200 kB\n";
        assert_eq!(Meminfo(node.to_owned()).clean_page_cache(), 670 << 10);
    }
}
