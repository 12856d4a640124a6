//! Who gets what of a step, over seeded random limits and lengths.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use warpline_scheduler::{Limits, Prompt, StepPlan};

use crate::simulation::{Simulation, terms};

fn each_seed(check: impl Fn(Limits, &mut StdRng)) {
    for seed in 0..40 {
        println!("seed {seed}");
        let rng = &mut StdRng::seed_from_u64(seed);
        let (sequences, step_tokens) = (rng.random_range(6..12), rng.random_range(40..100));
        check(Limits { pages: 400, sequences, step_tokens, step_picks: 16, prefix_cache: true }, rng);
    }
}

/// It shares no page with another.
fn prompt(length: usize, max_tokens: usize, rng: &mut StdRng) -> Prompt {
    Prompt { tokens: (0..length).map(|_| rng.random_range(0..1000)).collect(), max_tokens, ..Prompt::default() }
}

fn tokens_of(simulation: &Simulation, plan: &StepPlan, index: usize) -> usize {
    let entry = plan.entries.iter().find(|entry| entry.id == simulation.requests[index].id);
    entry.map_or(0, |entry| entry.positions.len())
}

fn tokens(plan: &StepPlan) -> usize {
    plan.entries.iter().map(|entry| entry.positions.len()).sum()
}

#[test]
fn a_short_prompt_is_read_at_once_beside_long_ones() {
    each_seed(|limits, rng| {
        let mut simulation = Simulation::new(limits);
        let (scored, length) = (rng.random(), rng.random_range(800..1000));
        for _ in 0..3 {
            simulation.add(Prompt { scored, ..prompt(length, 1, rng) });
        }
        (0..rng.random_range(0..4)).for_each(|_| drop(simulation.step()));
        let length = rng.random_range(1..150);
        let short = simulation.add(prompt(length, 1, rng));
        for _ in 0..length.div_ceil(limits.step_tokens / 2 - 1) + 1 {
            simulation.step();
        }
        assert!(simulation.requests[short].ended && !simulation.requests[0].ended);
    });
}

#[test]
fn the_next_turn_of_a_long_chat_counts_as_short() {
    each_seed(|limits, rng| {
        let mut simulation = Simulation::new(limits);
        let chat = prompt(800, 1, rng);
        simulation.add(chat.clone());
        simulation.finish();
        simulation.add(prompt(500, 1, rng));
        let next_turn = simulation.add(chat);
        let plan = simulation.step().unwrap();
        assert_eq!(tokens_of(&simulation, &plan, next_turn), 16);
    });
}

#[test]
fn under_a_flood_of_short_prompts_long_ones_keep_half_and_replies_their_pace() {
    each_seed(|limits, rng| {
        let mut simulation = Simulation::new(limits);
        let replies = [(); 2].map(|()| simulation.add(prompt(3, 500, rng)));
        let longs = [(); 2].map(|()| simulation.add(prompt(rng.random_range(500..900), 1, rng)));
        simulation.step();
        for long in longs {
            let length = simulation.requests[long].prompt.tokens.len();
            while !simulation.requests[long].ended {
                for _ in 0..3 {
                    simulation.add(prompt(rng.random_range(1..60), rng.random_range(1..4), rng));
                }
                let is_long = simulation.requests[long].tokens_run + limits.step_tokens < length;
                let plan = simulation.step().unwrap();
                assert_eq!(replies.map(|reply| tokens_of(&simulation, &plan, reply)), [1, 1]);
                if is_long {
                    assert_eq!(tokens(&plan), limits.step_tokens);
                    assert!(tokens_of(&simulation, &plan, long) >= (limits.step_tokens - limits.sequences) / 2);
                }
            }
        }
        assert!(simulation.requests.iter().filter(|request| request.ended).count() > 10);
    });
}

#[test]
fn equal_prompts_are_read_one_after_another_in_full_steps() {
    each_seed(|limits, rng| {
        let mut simulation = Simulation::new(limits);
        let (count, length) = (rng.random_range(1..9), rng.random_range(40..400));
        (0..count).for_each(|_| _ = simulation.add(prompt(length, 1, rng)));
        while simulation.tokens_run < count * length {
            let left = count * length - simulation.tokens_run;
            assert_eq!(tokens(&simulation.step().unwrap()), left.min(limits.step_tokens));
            let is_half_read = |request: &&crate::simulation::Request| (1..length).contains(&request.tokens_run);
            assert!(simulation.requests.iter().filter(is_half_read).count() <= 1);
        }
    });
}

#[test]
fn a_better_priority_takes_the_step_and_lends_none_of_it() {
    each_seed(|limits, rng| {
        let mut simulation = Simulation::new(limits);
        let usual = simulation.add(prompt(rng.random_range(200..900), 1, rng));
        simulation.step();
        simulation.add(prompt(5, 1, rng));
        let urgent = simulation.add_on(terms(-1, 0, 0), prompt(900, 1, rng));
        let plan = simulation.step().unwrap();
        assert_eq!([urgent, usual].map(|index| tokens_of(&simulation, &plan, index)), [limits.step_tokens - 1, 1]);
    });
}

#[test]
fn the_best_priority_is_never_preempted() {
    each_seed(|limits, rng| {
        let mut simulation = Simulation::new(Limits { pages: 10, prefix_cache: false, ..limits });
        for _ in 0..4 {
            simulation.add_on(terms(rng.random_range(0..3), 0, 0), prompt(rng.random_range(1..16), 120, rng));
        }
        simulation.step();
        let urgent = simulation.add_on(terms(-1, 0, 0), prompt(10, 120, rng));
        simulation.finish();
        assert!(simulation.scheduler.preemptions() > 0);
        assert_eq!(simulation.requests[urgent].tokens_run, 129);
    });
}

#[test]
fn a_request_for_many_replies_takes_turns_with_the_others() {
    each_seed(|limits, rng| {
        let mut simulation = Simulation::new(limits);
        let many = prompt(4, 3, rng);
        (0..60).for_each(|reply| _ = simulation.add_on(terms(0, reply, 0), many.clone()));
        (0..rng.random_range(1..8)).for_each(|_| drop(simulation.step()));
        let started = |simulation: &Simulation| {
            simulation.requests[..60].iter().filter(|request| request.cached_tokens.is_some()).count()
        };
        let (before, small) = (started(&simulation), simulation.add(prompt(9, 1, rng)));
        while simulation.requests[small].cached_tokens.is_none() {
            simulation.step();
        }
        assert!(started(&simulation) <= before + limits.sequences, "it gets one of the next seats");

        for _ in 0..1000 {
            while simulation.scheduler.waiting() < 60 - started(&simulation) + 12 {
                simulation.add(prompt(2, 1, rng));
            }
            simulation.step();
            if started(&simulation) == 60 {
                return;
            }
        }
        panic!("newcomers starve the large request");
    });
}
