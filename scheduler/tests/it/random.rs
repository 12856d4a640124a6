//! Seeded random arrivals, priorities, stops, cancellations, pauses and drafts on tight limits. The simulation holds the checks.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use warpline_scheduler::{Limits, PAGE_TOKENS, Prompt, Window};

use crate::simulation::{Simulation, terms};

fn arrive(simulation: &mut Simulation, capacity: usize, rng: &mut StdRng) {
    // Most prompts start like an earlier prompt or its reply, and many end at or next to the end of a page.
    let mut tokens = match simulation.requests.get(rng.random_range(0..=simulation.requests.len())) {
        Some(earlier) => earlier.truth.clone(),
        None => Vec::new(),
    };
    let near_page_end = PAGE_TOKENS * rng.random_range(1..5) + rng.random_range(0..2);
    let length = if rng.random() { near_page_end } else { rng.random_range(1..70) }.min(capacity - 1);
    tokens.truncate(if rng.random() { length } else { rng.random_range(0..=length) });
    tokens.resize_with(length, || rng.random_range(0..5));

    let max_tokens = rng.random_range(0..50).min(capacity - length);
    let prompt = Prompt { tokens, max_tokens, scored: rng.random_bool(0.2), by_token: rng.random_bool(0.1) };
    if prompt.has_work() {
        let index = simulation.add_on(terms(rng.random_range(-2..3) / 2, rng.random_range(0..3), 0), prompt);
        if max_tokens > 0 && rng.random() {
            simulation.requests[index].stop_at = Some(length + rng.random_range(1..=max_tokens));
        }
    }
}

/// Proposes the true continuation with a few tokens spoiled, and running past the length limit.
fn draft(simulation: &mut Simulation, rng: &mut StdRng) {
    simulation.collect_until(0);
    let mut drafts = Vec::new();
    simulation.scheduler.each_decoding(|id, &mut index, tokens| {
        let future = simulation.requests[index].truth[tokens.len()..].iter().chain(&[0; 7]);
        let future = future.take(rng.random_range(0..8));
        drafts.push((id, future.map(|token| token + u32::from(rng.random_bool(0.2))).collect()));
    });
    drafts.into_iter().for_each(|(id, draft)| simulation.scheduler.propose(id, draft));
}

fn run(seed: u64, windows: usize, recurrent: bool) -> Simulation {
    let rng = &mut StdRng::seed_from_u64(seed);
    let limits = Limits {
        pages: rng.random_range(1..20),
        sequences: rng.random_range(1..9),
        step_tokens: rng.random_range(1..60),
        step_picks: rng.random_range(1..20),
        prefix_cache: rng.random_bool(0.8),
    };
    let mut window = |_| {
        let tokens = rng.random_range(1..50);
        Window::new(tokens, Window::pages_seen(tokens) + rng.random_range(0..12))
    };
    let windows: Vec<_> = (0..windows).map(&mut window).collect();
    let mut simulation = Simulation::with_groups(limits, &windows, if recurrent { rng.random_range(2..14) } else { 0 });
    simulation.scheduler.defer_states(seed as usize % 4);
    for _ in 0..150 {
        while rng.random_bool(0.1) {
            arrive(&mut simulation, limits.pages * PAGE_TOKENS, rng);
        }
        if rng.random_bool(0.05) && !simulation.requests.is_empty() {
            simulation.cancel(rng.random_range(0..simulation.requests.len()));
        }
        for index in 0..simulation.requests.len() {
            let is_paused = simulation.requests[index].paused;
            simulation.set_paused(index, rng.random_bool(if is_paused { 0.6 } else { 0.05 }));
        }
        if rng.random_bool(0.2) {
            draft(&mut simulation, rng);
        }
        for entry in simulation.step().into_iter().flat_map(|plan| plan.entries).filter(|_| rng.random_bool(0.2)) {
            simulation.scheduler.reserve(entry.id, entry.positions.end + 7);
        }
    }
    simulation.finish();
    simulation
}

#[test]
fn every_request_ends_with_its_own_tokens_and_every_page_is_accounted_for() {
    check(0, false);
}

#[test]
fn the_same_holds_beside_windows() {
    check(2, false);
}

#[test]
fn the_same_holds_with_recurrent_state() {
    check(0, true);
    check(1, true);
}

fn check(windows: usize, recurrent: bool) {
    let mut seen = [0; 4];
    for seed in 0..300 {
        println!("seed {seed}");
        let simulation = run(seed, windows, recurrent);
        seen[0] += simulation.scheduler.preemptions() as usize;
        seen[1] += simulation.drafts_accepted;
        seen[2] += simulation.ended_in_flight;
        seen[3] += simulation.requests.iter().filter(|request| request.cached_tokens > Some(0)).count();
    }
    assert!(seen.iter().all(|&count| count > 100), "the runs reach the hard cases: {seen:?}");
}
