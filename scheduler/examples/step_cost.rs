//! Times the scheduler's share of a step with 256 sequences running and a queue behind them:
//! `cargo run --release --example step_cost`.

use std::collections::VecDeque;
use std::hint::black_box;
use std::time::Instant;

use warpline_scheduler::{Limits, Prompt, Scheduler, Verdict};

const RUNNING: usize = 256;
const STEPS: usize = 1000;

/// The mean cost of a step in microseconds. In each, sequences end and start, as many arrive, and one that waits
/// is cancelled and replaced.
fn step_cost(waiting: usize) -> f64 {
    let limits = Limits { pages: 16_384, sequences: RUNNING, step_tokens: 8192, step_picks: 512, prefix_cache: true };
    let mut scheduler = Scheduler::new(limits);
    let prompt = |index: u32| Prompt {
        tokens: (index..index + 128).collect(),
        max_tokens: 128 + index as usize % 256,
        ..Prompt::default()
    };
    let mut prompts = (0..).map(prompt);
    let mut ids = VecDeque::new();
    let mut started = Instant::now();
    for step in 0..2 * STEPS {
        if step == STEPS {
            started = Instant::now();
        }
        let missing = RUNNING + waiting - scheduler.running() - scheduler.waiting();
        ids.extend(prompts.by_ref().take(missing).map(|prompt| scheduler.add(prompt, ())));
        ids.pop_back().and_then(|id| scheduler.cancel(id));

        let plan = scheduler.schedule().expect("there are pages for all");
        for entry in &plan.entries {
            black_box(scheduler.inputs(entry));
        }
        if scheduler.steps_in_flight() == 2 {
            scheduler.complete(|(), pick| Verdict::Continue(pick.position as u32));
        }
    }
    started.elapsed().as_secs_f64() * 1e6 / STEPS as f64
}

fn main() {
    for waiting in [1000, 10_000] {
        let best = (0..5).map(|_| step_cost(waiting)).fold(f64::INFINITY, f64::min);
        println!("{RUNNING} running, {waiting:>5} waiting: {best:.1} µs a step");
    }
}
