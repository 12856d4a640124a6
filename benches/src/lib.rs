//! The workloads and reports behind warpline bench.
