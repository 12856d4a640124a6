//! `warpline-scheduler`.

use std::fmt::Debug;
use std::hash::Hash;
use std::ops::Range;

use warpline_scheduler::{
    Entry, Inputs, Limits, PAGE_TOKENS, PageId, Pick, Prompt, Scheduler, SequenceId, StepPlan, Verdict,
};

const _: () = {
    literal! { Limits { pages: usize, sequences: usize, step_tokens: usize, step_picks: usize, prefix_cache: bool } }
    literal! { Prompt { tokens: Vec<u32>, max_tokens: usize, scored: bool, by_token: bool } }
    literal! { StepPlan { entries: Vec<Entry>, started: Vec<(SequenceId, usize)> } }
    literal! { Entry {
        id: SequenceId, positions: Range<usize>, picked: Option<usize>, drafts: usize, picks: Range<usize>,
    } }
    literal! { Pick { number: usize, position: usize, drafts_before: Option<usize> } }
    literal! { Inputs {
        history: &'static [u32], known: &'static [u32], drafts: &'static [u32], pages: &'static [PageId],
    } }
    variants! { Verdict { Continue(token: u32), Finish } }
    let PageId(_) = PageId(0_u32);

    implements!([Copy + Debug + Eq + Hash + Send + Sync] for PageId, SequenceId);
    implements!([Ord] for SequenceId);
    implements!([Copy + Debug + Eq] for Verdict);
    implements!([Copy + Debug] for Limits, Pick);
    implements!([Clone + Debug + Default] for StepPlan, Prompt);
    implements!([Clone + Debug] for Entry);
    implements!([Debug] for Inputs);
    implements!([Send + Sync] for Scheduler<String>);
};

/// Implements no trait, so a new bound on jobs is noticed.
struct Job(Vec<usize>);

fn scheduler() -> Scheduler<Job> {
    Scheduler::new(Limits { pages: 8, sequences: 2, step_tokens: 64, step_picks: 8, prefix_cache: true })
}

fn prompt(max_tokens: usize) -> Prompt {
    Prompt { tokens: (0..20).collect(), max_tokens, scored: false, by_token: false }
}

fn choose_seven(job: &mut Job, pick: Pick) -> Verdict {
    job.0.push(pick.position);
    Verdict::Continue(7)
}

#[test]
fn a_sequence_is_read_then_decoded_with_drafts() {
    assert!(prompt(1).has_work() && !prompt(0).has_work());
    let mut scheduler = scheduler();
    let id = scheduler.add(prompt(4), Job(Vec::new()));
    assert_eq!((scheduler.waiting(), scheduler.running()), (1, 0));

    let StepPlan { entries, started } = scheduler.schedule().unwrap();
    assert_eq!((started, entries[0].id, entries[0].positions.clone()), (vec![(id, 0)], id, 0..20));
    assert_eq!(entries[0].each_pick().map(|pick| (pick.number, pick.position)).collect::<Vec<_>>(), [(0, 20)]);
    let (inputs, _): (Inputs, &Job) = scheduler.inputs(&entries[0]);
    assert_eq!((inputs.known, inputs.pages.len()), (&prompt(4).tokens[..], 2));
    assert_eq!((scheduler.steps_in_flight(), scheduler.running(), scheduler.pages_in_use()), (1, 1, 2));
    assert!(scheduler.complete(choose_seven).is_empty());

    let mut decoding = Vec::new();
    scheduler.each_decoding(|id, _: &mut Job, tokens: &[u32]| decoding.push((id, tokens.len())));
    assert_eq!(decoding, [(id, 21)]);
    scheduler.set_paused(id, true);
    assert!(scheduler.schedule().is_none());
    scheduler.set_paused(id, false);
    assert_eq!(scheduler.job_mut(id).unwrap().0, [20]);

    scheduler.propose(id, vec![7, 7]);
    let plan = scheduler.schedule().unwrap();
    assert_eq!((plan.entries[0].drafts, scheduler.inputs(&plan.entries[0]).0.drafts), (2, &[7, 7][..]));
    assert_eq!(scheduler.complete(choose_seven)[0].0, [20, 21, 22, 23]);
    assert!(scheduler.is_idle() && scheduler.preemptions() == 0_u64);
    scheduler.audit();
}

#[test]
fn a_prefix_is_reused_until_it_is_forgotten() {
    let mut scheduler = scheduler();
    let cached_tokens = |scheduler: &mut Scheduler<Job>| {
        let id = scheduler.add(prompt(9), Job(Vec::new()));
        let cached = scheduler.schedule().unwrap().started[0].1;
        scheduler.complete(choose_seven);
        assert!(scheduler.cancel(id).is_some());
        cached
    };
    assert_eq!([cached_tokens(&mut scheduler), cached_tokens(&mut scheduler)], [0, PAGE_TOKENS]);
    scheduler.forget_pages();
    assert_eq!((cached_tokens(&mut scheduler), PAGE_TOKENS), (0, 16));
}
