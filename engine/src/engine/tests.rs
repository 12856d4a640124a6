//! The step loop against a scripted device, for what real ones cannot show: the order of calls, and failures.

use std::sync::mpsc::{Receiver, Sender, channel};

use warpline_kernels::{Device, Heads, KernelTime, Limits, Mask, Picked, Work};
use warpline_models::Progress;

use crate::caches::Caches;
use crate::executor::Executor;
use crate::models::Models;
use crate::ranks::{Solo, Started};
use crate::{
    Config, DraftWith, Engine, Error, Event, Extras, Generation, GrammarSpec, NoProgress, Request, Result, Speculate,
    Submission,
};

/// What a device does when a step is collected, or an idle loop checks on it.
type Fate = fn() -> Result<()>;

/// Picks by position alone, and logs its calls as `f`orward, `s`ample, `c`ollect, `d`raft and `r`eveal.
struct Scripted {
    log: Sender<char>,
    /// Each `collect` waits for one. When the sender is gone, all goes well.
    fates: Receiver<Fate>,
    steps: Vec<Vec<usize>>,
    drafts: Vec<Vec<Picked>>,
}

impl Executor for Scripted {
    fn forward(&mut self, work: &Work) -> Result<()> {
        let positions = work.batch.sequences.iter().flat_map(|sequence| {
            let end = sequence.start + sequence.tokens.len();
            end + 1 - sequence.picks.len()..=end
        });
        self.steps.push(positions.collect());
        self.log.send('f').ok();
        Ok(())
    }

    fn sample(&mut self, _: &[Mask]) -> Result<()> {
        self.log.send('s').ok();
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<Picked>> {
        self.log.send('c').ok();
        self.fates.recv().map_or(Ok(()), |fate| fate())?;
        let picked = |position| Picked { token: Some(letter(position)), logprob: None, top: Vec::new() };
        Ok(self.steps.remove(0).into_iter().map(picked).collect())
    }

    fn draft(&mut self, passes: Vec<Work>) -> Result<()> {
        self.log.send('d').ok();
        let wrong = Picked { token: Some(0), logprob: None, top: Vec::new() };
        self.drafts = passes.iter().map(|work| vec![wrong.clone(); work.batch.pick_count()]).collect();
        Ok(())
    }

    fn collect_drafts(&mut self) -> Result<Vec<Vec<Picked>>> {
        self.log.send('r').ok();
        Ok(std::mem::take(&mut self.drafts))
    }

    fn check_idle(&mut self) -> Result<()> {
        Ok(())
    }

    fn profile(&mut self, _: &Work) -> Result<Vec<KernelTime>> {
        Ok(Vec::new())
    }

    fn read_ceiling_gb_s(&mut self) -> Result<f64> {
        Ok(1.0)
    }
}

/// The scripted model recites the alphabet for ever.
fn letter(position: usize) -> u32 {
    u32::from(b'a') + position as u32 % 26
}

/// An engine that runs two requests at once, its device's log, and the way to let each of its steps end.
fn scripted(config: Config) -> (Engine, Receiver<char>, Sender<Fate>) {
    scripted_with(config, &Extras::default())
}

fn scripted_with(config: Config, extras: &Extras) -> (Engine, Receiver<char>, Sender<Fate>) {
    let ((log, calls), (release, fates)) = (channel(), channel());
    let heads = Heads { query: 1, kv: 1, size: 64 };
    let config = Config { model: "random:smollm2-135m".into(), ..config };
    let engine = Engine::load_by(&config, extras, &NoProgress, move |config: &Config, _: &Models, _: &dyn Progress| {
        Ok(Started {
            executor: Box::new(Solo::new(
                Scripted { log, fates, steps: Vec::new(), drafts: Vec::new() },
                &config.ranks,
            )),
            device: Device { name: "scripted".into(), is_gpu: false, datasheet_gb_s: None },
            device_reason: String::new(),
            limits: Limits {
                tokens: 64,
                sequences: 2,
                picks: 16,
                context_tokens: 512,
                vocabulary: 256,
                heads,
                drafts: true,
            },
            step_weight_bytes: 1000,
            experts: (0, 0),
            caches: Caches { pages: 64, token_bytes: 10, reads: vec![(None, 10)], ..Caches::default() },
        })
    });
    (engine.unwrap(), calls, release)
}

fn request(prompt_tokens: usize, max_tokens: usize) -> Request {
    Request { prompt: (0..prompt_tokens).map(letter).collect(), max_tokens: Some(max_tokens), ..Request::default() }
}

fn last_event(mut generation: Generation) -> Event {
    std::iter::from_fn(|| generation.blocking_next()).last().unwrap()
}

/// The device's calls for one request.
fn calls(speculate: Speculate, request: impl FnOnce(&Engine) -> Request) -> String {
    let (engine, log, _) = scripted(Config { speculate, ..Config::default() });
    assert!(matches!(last_event(engine.submit(request(&engine)).unwrap()), Event::Finished { .. }));
    drop(engine);
    log.iter().collect()
}

#[test]
fn a_step_that_hangs_fails_the_engine_while_it_is_still_stuck() {
    let timeout = std::time::Duration::from_millis(100);
    let (engine, _, release) =
        scripted(Config { ranks: crate::RankOptions { timeout, ..Default::default() }, ..Config::default() });
    let generation = engine.submit(request(4, 2)).unwrap();
    let failure = (0..600).find_map(|_| {
        std::thread::sleep(timeout);
        engine.failure()
    });
    drop(release);
    assert!(failure.as_ref().is_some_and(|cause| cause.starts_with("a step took over 100ms, so the GPU has hung")));
    assert!(matches!(last_event(generation), Event::Failed(cause) if cause.contains("has hung")));
}

#[test]
fn the_next_step_is_queued_before_the_last_is_collected_but_never_past_the_limit() {
    assert_eq!(calls(Speculate::Off, |_| request(3, 1)), "fsc");
    assert_eq!(calls(Speculate::Off, |_| request(3, 3)), "fsfscfscc");
    assert_eq!(calls(Speculate::Off, |_| Request { stop: vec!["d".into()], ..request(3, 9) }), "fsfscc");
}

#[test]
fn masks_are_made_while_the_forward_pass_runs() {
    let letters = GrammarSpec::Lark("start: /[a-z]+/".into());
    let constrained = |engine: &Engine| Request { grammar: Some(engine.grammar(&letters).unwrap()), ..request(3, 3) };
    assert_eq!(calls(Speculate::Off, constrained), "fsfcsfcsc");
}

#[test]
fn speculation_keeps_the_overlap_until_there_is_a_draft() {
    assert_eq!(calls(Speculate::Ngram, |_| request(3, 20)), calls(Speculate::Off, |_| request(3, 20)));
    assert_eq!(calls(Speculate::Ngram, |_| request(40, 1 + 3 * 8)), "fsc".repeat(4));
}

#[test]
fn the_next_step_is_queued_while_the_device_drafts_for_it() {
    let draft_with = Some(DraftWith::Model("random:smollm2-135m".into()));
    let (engine, log, _) =
        scripted_with(Config::default(), &Extras { draft_with, fixed_drafts: true, ..Extras::default() });
    assert!(matches!(last_event(engine.submit(request(3, 4)).unwrap()), Event::Finished { .. }));
    drop(engine);
    assert_eq!(log.iter().collect::<String>(), ["fsdc", "frsdc", "frsc", "fsc"].concat());
}

#[test]
fn dropping_a_generation_frees_its_place_and_its_pages() {
    let (engine, _, release) = scripted(Config::default());
    let generations = engine.submit_all(vec![request(40, 400); 3]).unwrap();
    drop(generations);
    drop(release);
    last_event(engine.submit(request(1, 5)).unwrap());
    let stats = engine.stats();
    assert_eq!((stats.running, stats.waiting, stats.kv_pages_in_use), (0, 0, 0));
    assert!(stats.generated_tokens < 10, "{stats:?}");
}

#[test]
fn max_queue_counts_only_requests_that_must_wait() {
    for max_queue in [0, 3] {
        let (engine, _, release) = scripted(Config { max_queue: Some(max_queue), ..Config::default() });
        assert!(matches!(engine.submit_all(vec![request(1, 5); 3 + max_queue]), Err(Error::QueueFull)));
        let admitted = engine.submit_all(vec![request(1, 5); 2 + max_queue]).unwrap();
        assert!(matches!(engine.submit(request(1, 5)), Err(Error::QueueFull)));
        drop(release);
        assert!(admitted.into_iter().all(|generation| matches!(last_event(generation), Event::Finished { .. })));
        engine.submit(request(1, 5)).unwrap();
    }
}

#[test]
fn more_replies_than_could_ever_be_queued_are_invalid() {
    let (engine, _, release) = scripted(Config { max_queue: Some(0), ..Config::default() });
    let (one, too_many) = (|| request(50, 5), |error| matches!(error, Error::Invalid { param: "n", .. }));
    assert!(engine.submit_with(Submission::new(one()).replies(3)).is_err_and(too_many));
    let admitted = engine.submit_with(Submission::new(one()).replies(2)).unwrap();
    assert!(matches!(engine.submit_with(Submission::new(one())), Err(Error::QueueFull)));
    drop(release);
    assert!(admitted.into_iter().all(|generation| matches!(last_event(generation), Event::Finished { .. })));
    engine.submit(one()).unwrap();
}

#[test]
fn a_reply_fails_when_too_much_of_it_is_unread_and_only_then() {
    let (engine, _, release) = scripted(Config::default());
    let submit = || engine.submit_with(Submission::new(request(1, 200)).max_unread_bytes(2000)).unwrap().remove(0);
    let mut read = submit();
    assert!(matches!(read.blocking_next(), Some(Event::Started { .. })));
    for _ in 0..200 {
        release.send(|| Ok(())).unwrap();
        assert!(matches!(read.blocking_next(), Some(Event::Token { .. })));
    }
    drop(release);
    let unread = submit();
    last_event(engine.submit(request(1, 300)).unwrap());
    assert!(matches!(last_event(unread), Event::Failed(reason) if reason.contains("waiting to be read")));
}

#[test]
fn a_fault_or_a_panic_fails_every_request_and_all_later_calls() {
    let fates: [Fate; 2] = [|| Err(Error::Failed("the card is on fire".into())), || panic!("the card is on fire")];
    for fate in fates {
        let (engine, log, release) = scripted(Config::default());
        let mut generations = engine.submit_all(vec![request(1, 5); 3]).unwrap();
        // One more, which the loop never gets to read.
        log.iter().find(|&call| call == 'c');
        generations.push(engine.submit(request(1, 5)).unwrap());
        release.send(fate).unwrap();
        for generation in generations {
            assert!(matches!(last_event(generation), Event::Failed(reason) if reason.contains("on fire")));
        }
        assert!(engine.failure().unwrap().contains("on fire"));
        assert!(matches!(engine.submit(request(1, 5)), Err(Error::Failed(_))));
        assert!(matches!(engine.read_ceiling_gb_s(), Err(Error::Failed(_))));
    }
}

#[test]
fn a_generation_that_outlives_its_engine_fails() {
    let (engine, _, release) = scripted(Config::default());
    let generation = engine.submit(request(1, 400)).unwrap();
    engine.0.commands.send(crate::step_loop::Command::Stop).unwrap();
    drop((release, engine));
    assert_eq!(last_event(generation), Event::Failed("the engine was shut down".into()));
}

/// Any letters, by a rule that takes a great deal of work to follow.
fn costly_letters() -> GrammarSpec {
    let options: Vec<_> = (1..=60).map(|gap| format!("/[a-z]*[a-m][a-z]{{{gap}}}!/")).collect();
    GrammarSpec::Lark(format!("start: {}", options.join(" | ")))
}

#[test]
fn a_reply_with_costly_masks_sits_out_steps_only_while_it_would_hold_up_others() {
    for (others, sits_out) in [(0, false), (1, true)] {
        let (engine, log, _) = scripted(Config::default());
        let costly = Request { grammar: Some(engine.grammar(&costly_letters()).unwrap()), ..request(3, 60) };
        let generations = engine.submit_all([vec![costly], vec![request(3, 60); others]].concat()).unwrap();
        for event in generations.into_iter().map(last_event) {
            assert!(matches!(event, Event::Finished { completion_tokens: 60, .. }), "{event:?}");
        }
        assert_eq!(log.try_iter().filter(|&call| call == 'f').count() > 60, sits_out);
    }
}
