//! What the scheduler promises beyond right answers.

use std::ops::Range;

use warpline_scheduler::{Limits, Prompt, Window};

use crate::simulation::{Simulation, terms};

const ROOMY: Limits = Limits { pages: 64, sequences: 8, step_tokens: 64, step_picks: 16, prefix_cache: true };

fn prompt(tokens: Range<u32>, max_tokens: usize) -> Prompt {
    Prompt { tokens: tokens.collect(), max_tokens, ..Prompt::default() }
}

/// Runs `prompt` to its end, and says how much of it came from the cache.
fn cached_tokens(simulation: &mut Simulation, prompt: Prompt) -> usize {
    let index = simulation.add(prompt);
    simulation.finish();
    simulation.requests[index].cached_tokens.unwrap()
}

/// The tokens of each entry of the next step.
fn step_shape(simulation: &mut Simulation) -> Vec<usize> {
    simulation.step().unwrap().entries.iter().map(|entry| entry.positions.len()).collect()
}

#[test]
fn a_second_turn_reuses_the_first_prompt_and_its_reply() {
    let mut simulation = Simulation::new(ROOMY);
    assert_eq!(cached_tokens(&mut simulation, prompt(0..20, 30)), 0);
    let tokens = [&simulation.requests[0].truth[..], &[7, 8, 9]].concat();
    assert_eq!(cached_tokens(&mut simulation, Prompt { tokens, ..prompt(0..0, 1) }), 48);
}

#[test]
fn prompts_that_arrive_together_pay_for_their_prefix_once() {
    for (length, tokens_run) in [(40, 40 + 3 * 8), (200, 200 + 3 * 8), (32, 32 + 3 * 16)] {
        let mut simulation = Simulation::new(ROOMY);
        for _ in 0..4 {
            simulation.add(prompt(0..length, 1));
        }
        simulation.finish();
        assert_eq!(simulation.tokens_run, tokens_run);
    }
}

#[test]
fn a_page_is_shared_only_after_the_same_prefix() {
    let mut simulation = Simulation::new(ROOMY);
    cached_tokens(&mut simulation, prompt(0..40, 1));
    assert_eq!(cached_tokens(&mut simulation, prompt(16..40, 1)), 0);
}

#[test]
fn a_page_is_shared_only_under_the_same_salt() {
    let mut simulation = Simulation::new(ROOMY);
    for expected in [0, 32] {
        // Small salts must not be taken for the names of prefixes.
        let indices = [0, 1, 2, u128::MAX].map(|salt| simulation.add_on(terms(0, 0, salt), prompt(0..40, 1)));
        simulation.finish();
        assert_eq!(indices.map(|index| simulation.requests[index].cached_tokens), [Some(expected); 4]);
    }
}

#[test]
fn a_page_filled_by_a_lone_token_is_not_shared_within_its_step() {
    let mut simulation = Simulation::new(ROOMY);
    simulation.add(Prompt { by_token: true, ..prompt(0..17, 1) });
    (0..15).for_each(|_| assert_eq!(step_shape(&mut simulation), [1]));
    simulation.add(prompt(0..17, 1));
    assert_eq!(step_shape(&mut simulation), [1, 17]);
}

#[test]
fn scored_prompts_and_a_disabled_cache_skip_nothing() {
    let mut simulation = Simulation::new(ROOMY);
    cached_tokens(&mut simulation, prompt(0..40, 1));
    assert_eq!(cached_tokens(&mut simulation, Prompt { scored: true, ..prompt(0..40, 0) }), 0);
    assert_eq!(cached_tokens(&mut simulation, Prompt { by_token: true, ..prompt(0..40, 1) }), 0);
    assert_eq!(cached_tokens(&mut simulation, prompt(0..40, 1)), 32);

    let mut simulation = Simulation::new(Limits { prefix_cache: false, ..ROOMY });
    cached_tokens(&mut simulation, prompt(0..40, 1));
    assert_eq!(cached_tokens(&mut simulation, prompt(0..40, 1)), 0);
}

#[test]
fn eviction_takes_the_least_recently_used_prefix_from_its_end() {
    let mut simulation = Simulation::new(Limits { pages: 6, ..ROOMY });
    for start in [0, 100, 0, 200] {
        cached_tokens(&mut simulation, prompt(start..start + 33, 1));
    }
    assert_eq!(cached_tokens(&mut simulation, prompt(0..33, 1)), 32);
    assert_eq!(cached_tokens(&mut simulation, prompt(100..133, 1)), 16);
}

#[test]
fn running_streams_get_a_token_with_every_chunk_of_a_long_prompt() {
    let mut simulation = Simulation::new(ROOMY);
    simulation.add(prompt(0..4, 100));
    simulation.step();
    simulation.add(prompt(100..300, 1));
    for chunk in [63, 63, 63, 11] {
        assert_eq!(step_shape(&mut simulation), [1, chunk]);
    }
}

#[test]
fn streams_that_fit_only_alone_all_start_and_end_in_order() {
    let mut simulation = Simulation::new(Limits { pages: 6, ..ROOMY });
    for start in [0, 100, 200] {
        simulation.add(prompt(start..start + 6, 90));
    }
    assert_eq!(step_shape(&mut simulation), [6, 6, 6]);
    // However many newcomers there are, none overtakes a request that was preempted.
    while !simulation.requests[2].ended {
        simulation.add(prompt(0..1, 90));
        simulation.step();
        assert!(simulation.requests.is_sorted_by_key(|request| !request.ended));
    }
    assert!(simulation.scheduler.preemptions() > 0);
}

#[test]
fn pages_of_a_cancelled_request_return_after_its_step() {
    let mut simulation = Simulation::new(ROOMY);
    let index = simulation.add(prompt(0..100, 5));
    simulation.step();
    simulation.cancel(index);
    assert_eq!(simulation.scheduler.pages_in_use(), 7);
    simulation.collect_until(0);
    assert_eq!(simulation.scheduler.pages_in_use(), 0);
}

/// A cache whose second group has a window of 33 tokens, which spans three pages.
fn windowed(window_pages: usize) -> Simulation {
    Simulation::with_groups(Limits { pages: 64, ..ROOMY }, &[Window::new(33, window_pages)], 0)
}

#[test]
fn a_window_holds_only_what_the_next_token_sees() {
    let mut simulation = windowed(40);
    simulation.add(prompt(0..200, 100));
    while simulation.requests[0].next_position < 290 {
        simulation.step();
        let in_use: Vec<_> = simulation.scheduler.pages_in_use_by_group().collect();
        // One more page is held for the step in flight.
        assert!(simulation.requests[0].next_position == 200 || (in_use[0] >= 13 && in_use[1] <= 4), "{in_use:?}");
    }
}

#[test]
fn pages_behind_the_window_still_serve_prefixes() {
    let mut simulation = windowed(40);
    assert_eq!(cached_tokens(&mut simulation, prompt(0..200, 1)), 0);
    assert_eq!(cached_tokens(&mut simulation, prompt(0..200, 1)), 192);
    assert_eq!(cached_tokens(&mut simulation, prompt(0..70, 1)), 64);
}

#[test]
fn a_hit_needs_the_whole_window_before_it() {
    let mut simulation = windowed(3);
    assert_eq!(cached_tokens(&mut simulation, prompt(0..200, 1)), 0);
    assert_eq!(cached_tokens(&mut simulation, prompt(0..200, 1)), 192);
    assert_eq!(cached_tokens(&mut simulation, prompt(0..190, 1)), 0);
}

fn recurrent(pages: usize) -> Simulation {
    Simulation::with_groups(Limits { pages, ..ROOMY }, &[], 16)
}

#[test]
fn a_next_turn_finds_a_state_whether_it_keeps_the_reply_or_rewrites_its_header() {
    let mut simulation = recurrent(64);
    assert_eq!(cached_tokens(&mut simulation, prompt(0..99, 60)), 0);
    let kept = simulation.requests[0].truth.iter().copied().chain(500..520);
    let kept = Prompt { tokens: kept.collect(), max_tokens: 1, ..Prompt::default() };
    assert_eq!(cached_tokens(&mut simulation, kept), 144);
    let rewritten = Prompt { tokens: (0..92).chain(600..650).collect(), max_tokens: 1, ..Prompt::default() };
    assert_eq!(cached_tokens(&mut simulation, rewritten), 80);
}

#[test]
fn a_shared_beginning_gets_a_state_once_two_prompts_have_parted() {
    let mut simulation = recurrent(64);
    let chat = |own: u32| Prompt { tokens: (0..70).chain(own..own + 60).collect(), max_tokens: 1, ..Prompt::default() };
    assert_eq!([100, 200, 300].map(|own| cached_tokens(&mut simulation, chat(own))), [0, 0, 64]);
}

#[test]
fn replies_to_one_prompt_wait_a_step_for_its_state() {
    let mut simulation = recurrent(64);
    let replies = [(); 3].map(|()| simulation.add(prompt(0..40, 5)));
    simulation.finish();
    assert_eq!(replies.map(|index| simulation.requests[index].cached_tokens.unwrap()), [0, 32, 32]);
}

#[test]
fn a_preempted_sequence_resumes_from_its_latest_state() {
    // The older ends just after the cache runs out, and takes only the younger's last page.
    let mut simulation = recurrent(9);
    simulation.add(prompt(0..20, 50));
    simulation.add(prompt(100..125, 70));
    simulation.finish();
    assert_eq!(simulation.scheduler.preemptions(), 1);
    assert!(simulation.tokens_run < 69 + 94 + 16, "{}", simulation.tokens_run);
}
