//! What can be checked of the CUDA backend without a GPU: that its launches can be planned for every kind of card,
//! and that the kernels which they name compile.

use std::collections::BTreeSet;
use std::io::Write;

use super::card::Card;
use super::compiler::{Compiler, Kernel};
use super::driver::{ON_PAPER, Queue};
use super::{Cuda, sources};
use crate::Options;
use crate::parallel::map_in_parallel;
use crate::selftest::{Case, paths};

/// Capability, SMs and shared memory of an A100, an L4, an H100 and an RTX 5090.
pub const CARDS: [(usize, usize, usize); 4] =
    [(80, 108, 163 << 10), (89, 58, 99 << 10), (90, 132, 227 << 10), (120, 170, 99 << 10)];

pub fn card((capability, sms, shared_bytes): (usize, usize, usize)) -> Card {
    Card {
        name: "paper".into(),
        capability,
        true_capability: capability,
        sms,
        shared_bytes,
        policy_window_bytes: 0,
        datasheet_gb_s: 1.0,
    }
}

/// A backend whose calls to the driver do nothing.
fn on_paper(figures: (usize, usize, usize), options: Options) -> Cuda {
    ON_PAPER.set(true);
    Cuda::on(card(figures), Compiler::find(13_000, None).unwrap(), Queue::open(0).unwrap(), options)
}

/// The kernels that the self-test launches on a card.
fn planned(card: (usize, usize, usize)) -> Vec<Kernel> {
    let mut kernels = vec![Kernel::new("read_memory")];
    for (_, options) in paths().into_iter().filter(|(_, options)| card.0 == 90 || !options.portable) {
        let mut cases = Case::all(false).into_iter().filter(|case| case.suits(options));
        kernels.extend(
            on_paper(card, options).plan(|cuda| cases.try_for_each(|case| case.run(cuda, false).map(drop))).unwrap(),
        );
    }
    kernels.sort_by_key(ToString::to_string);
    kernels.dedup();
    kernels
}

/// Every kernel, in every weight format, for both cache types and for the widest heads. The other macros vary from one to the next.
#[test]
fn every_kernel_compiles_for_every_card() {
    let compiler = match Compiler::find(13_000, None) {
        Ok(compiler) => compiler,
        Err(error) if std::env::var_os("WARPLINE_REQUIRE_NVRTC").is_some() => panic!("{error}"),
        Err(_) => return drop(std::io::stderr().write_all(b"skipped: no NVRTC\n")),
    };
    for card in CARDS {
        let target = self::card(card).target();
        let mut kernels = planned(card);
        let mut seen = BTreeSet::new();
        kernels.retain(|kernel| {
            let text = kernel.to_string();
            let essence = |word: &&str| {
                ["FORMAT=", "FACTORS=", "FP8_", "FUSED=", "CLUSTER=8", "HEAD_SIZE=512", "GATED=1", "ROUTED=1"]
                    .iter()
                    .any(|name| word.starts_with(name))
            };
            seen.insert((kernel.name, text.split(' ').filter(essence).collect::<String>()))
        });
        let names: BTreeSet<_> = kernels.iter().map(|kernel| kernel.name).collect();
        let suits =
            |name: &&str| (card.0 == 90 || !name.ends_with("wgmma")) && (card.0 >= 89 || *name != "inputs_to_fp8");
        let wanted = sources::KERNELS.iter().map(|source| source.name).filter(suits);
        assert_eq!(names, wanted.collect(), "{target}");
        for outcome in map_in_parallel(&kernels, usize::MAX, |kernel| compiler.run(kernel, &self::card(card))) {
            let (code, log) = outcome.unwrap_or_else(|error| panic!("{error}"));
            assert!(code.starts_with(b"\x7fELF") && !log.contains("Performance Loss"), "{target}: {log}");
        }
    }
}

#[test]
fn the_backend_can_be_used_inside_catch_unwind() {
    fn is_unwind_safe<T: std::panic::UnwindSafe + std::panic::RefUnwindSafe>() {}
    is_unwind_safe::<super::Cuda>();
}
