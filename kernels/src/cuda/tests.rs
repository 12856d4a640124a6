//! What can be checked of the CUDA backend without a GPU: that its launches can be planned for every kind of card,
//! and that the kernels which they name compile.

use std::collections::BTreeSet;
use std::io::Write;

use super::card::Card;
use super::compiler::{Compiler, Kernel};
use super::driver::{ON_PAPER, Queue};
use super::step::StepShape;
use super::{Cuda, sources};
use crate::parallel::map_in_parallel;
use crate::selftest::{Case, paths};
use crate::{Backend, Heads, Limits, Options};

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

fn compiler_or_skip() -> Option<Compiler> {
    let found = Compiler::find(13_000, None);
    if let Err(error) = &found {
        assert!(std::env::var_os("WARPLINE_REQUIRE_NVRTC").is_none(), "{error}");
        let _ = std::io::stderr().write_all(b"skipped: no NVRTC\n");
    }
    found.ok()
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

fn spilled_bytes(log: &str) -> usize {
    let (before, _) = log.split_once(" bytes spill stores").expect("ptxas reports its spills");
    before.rsplit(' ').next().unwrap().parse().unwrap()
}

/// Every weight format, both cache types, the widest heads, and a tile that is scaled in two turns.
const ESSENTIAL_MACROS: [&str; 9] =
    ["FORMAT=", "FACTORS=", "FP8_", "FUSED=", "CLUSTER=8", "HEAD_SIZE=512", "GATED=1", "ROUTED=1", "TOKENS=232"];

/// With every combination of those. The other macros vary from one to the next.
#[test]
fn every_kernel_compiles_for_every_card() {
    let Some(compiler) = compiler_or_skip() else { return };
    for card in CARDS {
        let target = self::card(card).target();
        let mut kernels = planned(card);
        let mut seen = BTreeSet::new();
        kernels.retain(|kernel| {
            let text = kernel.to_string();
            let essence = |word: &&str| ESSENTIAL_MACROS.iter().any(|name| word.starts_with(name));
            seen.insert((kernel.name, text.split(' ').filter(essence).collect::<String>()))
        });
        let names: BTreeSet<_> = kernels.iter().map(|kernel| kernel.name).collect();
        let suits =
            |name: &&str| (card.0 == 90 || !name.ends_with("wgmma")) && (card.0 >= 89 || *name != "inputs_to_fp8");
        let wanted = sources::KERNELS.iter().map(|source| source.name).filter(suits);
        assert_eq!(names, wanted.collect(), "{target}");
        let outcomes = map_in_parallel(&kernels, usize::MAX, |kernel| compiler.run(kernel, &self::card(card)));
        for (kernel, outcome) in kernels.iter().zip(outcomes) {
            let (code, log) = outcome.unwrap_or_else(|error| panic!("{error}"));
            assert!(code.starts_with(b"\x7fELF") && !log.contains("Performance Loss"), "{target}: {log}");
            assert!(kernel.name != "gemm_wgmma" || spilled_bytes(&log) <= 64, "{kernel} spills its sums: {log}");
        }
    }
}

/// Short runs are not tiled, yet together they can be longer than any step that is prepared at its full length.
#[test]
fn a_step_of_more_tokens_than_picks_is_narrowed() {
    let Some(_) = compiler_or_skip() else { return };
    let mut cuda = on_paper((90, 132, 227 << 10), Options::default());
    let heads = Heads { query: 2, kv: 1, size: 64 };
    let limits = Limits { tokens: 32, sequences: 4, picks: 4, context_tokens: 16, vocabulary: 1, heads, drafts: false };
    let mut step = cuda.new_step(&limits).unwrap();
    let (mut all, mut picks) = (cuda.new_stream(32, 128).unwrap(), cuda.new_stream(4, 128).unwrap());
    for (tokens, narrows) in [(4, false), (5, true)] {
        step.pretend(StepShape { tokens, picks: 1, tasks: tokens, tiled: false, fused: false });
        all.x.rewrite(tokens);
        let keep = |cuda: &mut Cuda| cuda.keep_picks(&step, &all, None, &mut picks).map(|did| assert_eq!(did, narrows));
        cuda.plan(keep).unwrap();
    }
}

#[test]
fn the_backend_can_be_used_inside_catch_unwind() {
    fn is_unwind_safe<T: std::panic::UnwindSafe + std::panic::RefUnwindSafe>() {}
    is_unwind_safe::<super::Cuda>();
}
