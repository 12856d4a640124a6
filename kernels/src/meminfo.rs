//! Linux's accounts of memory: the machine's, a node's, or a container's.

pub struct Meminfo(String);

impl Meminfo {
    /// Empty if there is no such file.
    pub fn read(path: &str) -> Self {
        Self(std::fs::read_to_string(path).unwrap_or_default())
    }

    /// Bytes, or a count if the line has no unit. Zero if there is no such line.
    pub fn get(&self, name: &str) -> usize {
        let value = |line: &str| {
            let mut words = line.split_whitespace().skip_while(|word| word.trim_end_matches(':') != name).skip(1);
            let number: usize = words.next()?.parse().ok()?;
            Some(if words.next() == Some("kB") { number << 10 } else { number })
        };
        self.0.lines().find_map(value).unwrap_or(0)
    }

    /// As NVIDIA advises for DGX Spark, but without swap: a KV cache is not worth swapping other programs out for.
    pub fn available_to_integrated_card(&self) -> usize {
        match self.get("HugePages_Total") {
            0 => self.get("MemAvailable"),
            _ => self.get("HugePages_Free") * self.get("Hugepagesize"),
        }
    }

    /// What a container with these statistics can still take under its limit. Its page cache gives way.
    pub fn left_in_container(&self, limit_bytes: usize) -> usize {
        limit_bytes.saturating_sub(self.get("anon") + self.get("shmem"))
    }

    pub fn clean_page_cache(&self) -> usize {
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
    fn a_container_has_its_limit_less_what_it_cannot_free() {
        let statistics = Meminfo("inactive_anon 9\nanon 7000\nfile 900\nshmem 200\nanon_thp 4000\n".to_owned());
        assert_eq!([8000, 7100].map(|limit| statistics.left_in_container(limit)), [800, 0]);
    }

    #[test]
    fn of_a_node_s_pages_only_clean_ones_of_files_count() {
        let node = "\nNode 1 Active:  900 kB\nNode 1 Active(file):  400 kB\nNode 1 Inactive(file): 300 kB\n\
                    Node 1 Dirty: 20 kB\nNode 1 WritebackTmp: 7 kB\nNode 1 Writeback: 10 kB\nNode 1 Shmem: 200 kB\n";
        assert_eq!(Meminfo(node.to_owned()).clean_page_cache(), 670 << 10);
    }
}
