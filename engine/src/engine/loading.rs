//! Starting the engine's thread, which opens the devices and never lets them leave it.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;

use warpline_kernels::PAGE_TOKENS;
use warpline_models::{Model, Preview, Progress, Quantize, Scheme, Tokenizer};

use crate::models::Models;
use crate::ranks::{self, Started};
use crate::step_loop::{Command, Shared, StepLoop};
use crate::{Config, Error, Extras, Info, Result, drafting};

/// Opens the devices and loads the model onto them.
pub(super) trait Start: FnOnce(&Config, &Models, &dyn Progress) -> Result<Started> + Send + 'static {}

impl<F: FnOnce(&Config, &Models, &dyn Progress) -> Result<Started> + Send + 'static> Start for F {}

/// Returns when the thread is ready to read its `commands`.
pub(super) fn spawn(
    (config, extras): (&Config, &Extras),
    progress: &dyn Progress,
    start: impl Start,
    commands: (Sender<Command>, Receiver<Command>),
) -> Result<(JoinHandle<()>, Shared)> {
    let check = |preview: Preview| {
        let checked = match preview {
            Preview::Config(model) => ranks::check(&for_model(config, model), model),
            Preview::Gguf(bytes, others) => ranks::check_file(config, bytes, others),
        };
        checked.map_err(|error| format!("{error}\n  no weights were downloaded"))
    };
    let model = Model::open_checked(&config.model, progress, &check)?;
    let tokenizer = Arc::new(model.tokenizer(config.chat_template.as_deref())?);
    let (reports, news) = channel();
    let (own_config, models) = (for_model(config, &model), Models::new(model, extras, progress)?);
    models.check_vocabulary(&tokenizer)?;
    if models.main.has_mtp() && extras.draft_with.is_none() && !models.main.is_random() {
        tracing::info!("this checkpoint has an MTP layer, with which --speculate mtp decodes faster");
    }
    let thread = std::thread::Builder::new().name("warpline-engine".into()).spawn(move || {
        let relay = Relay(reports);
        match start(&own_config, &models, &relay) {
            Ok(started) => serve(&own_config, models, tokenizer, started, commands, &relay),
            Err(error) => relay.send(Loading::Done(Err(error))),
        }
    });
    let thread = thread.map_err(|error| Error::Failed(format!("cannot start the engine's thread: {error}")))?;
    Ok((thread, Relay::forward(news, progress)?))
}

/// Asking for FP8 of a checkpoint that was published in it asks for nothing.
fn for_model(config: &Config, model: &Model) -> Config {
    let is_done = (config.quant, config.group_size, model.quant_method()) == (Some(Scheme::Fp8), None, Some("fp8"));
    Config { quant: config.quant.filter(|_| !is_done), ..config.clone() }
}

/// The engine's thread, from the moment that the devices are ready.
fn serve(
    config: &Config,
    models: Models,
    tokenizer: Arc<Tokenizer>,
    mut started: Started,
    commands: (Sender<Command>, Receiver<Command>),
    relay: &Relay,
) {
    let Started { limits, caches, .. } = started;
    let (drafter, model) = (drafting::choose(config, &models, &limits, caches.pages), &models.main);
    let mut eos_token_ids = model.eos_token_ids().to_vec();
    let is_new = |id: &u32| (*id as usize) < limits.vocabulary && !model.eos_token_ids().contains(id);
    eos_token_ids.extend(tokenizer.eos_token_id().filter(is_new));
    // A random model's format is given as the end of its name, but reported as any other's is.
    let format = model.quant_method().filter(|_| model.is_random());
    let info = Info {
        model: format
            .and_then(|format| config.model.strip_suffix(&format!(":{format}")))
            .unwrap_or(&config.model)
            .to_owned(),
        is_random: model.is_random(),
        device: started.device,
        device_reason: started.device_reason,
        quant: model
            .quant_method()
            .or(Quantize { scheme: config.quant, group_size: config.group_size }.name())
            .unwrap_or("none")
            .into(),
        tp: config.tp,
        max_model_len: limits.context_tokens,
        max_num_seqs: limits.sequences,
        max_num_batched_tokens: limits.tokens,
        vocabulary: limits.vocabulary,
        eos_token_ids,
        suppressed_tokens: model.suppressed_tokens().to_vec(),
        sampling_defaults: model.sampling_defaults().clone(),
        kv_cache_tokens: caches.pages * PAGE_TOKENS,
        step_weight_bytes: started.step_weight_bytes,
        kv_bytes_per_token: caches.token_bytes,
        experts: started.experts,
        caches,
    };
    drop(models);
    let limits = warpline_scheduler::Limits {
        pages: info.caches.pages,
        sequences: limits.sequences,
        step_tokens: limits.tokens,
        step_picks: limits.picks,
        prefix_cache: !config.no_prefix_cache,
    };
    let shared = Shared { info: Arc::new(info), tokenizer, status: Arc::default() };
    let status = shared.status.clone();
    started.executor.on_failure(Box::new(move |cause| drop(status.failure.set(cause))));
    let step_loop = StepLoop::new(started.executor, limits, drafter, commands, shared.clone());
    relay.send(Loading::Done(Ok(shared)));
    step_loop.run();
}

/// News from the engine's thread to the caller of [`spawn`], whose [`Progress`] it cannot borrow.
enum Loading {
    Start(String, u64),
    Advance(u64),
    Finish,
    Done(Result<Shared>),
}

struct Relay(Sender<Loading>);

impl Relay {
    fn send(&self, news: Loading) {
        self.0.send(news).ok();
    }

    fn forward(news: Receiver<Loading>, progress: &dyn Progress) -> Result<Shared> {
        for item in news {
            match item {
                Loading::Start(label, total_bytes) => progress.start(&label, total_bytes),
                Loading::Advance(bytes) => progress.advance(bytes),
                Loading::Finish => progress.finish(),
                Loading::Done(result) => return result,
            }
        }
        Err(Error::Failed("the engine's thread panicked while it loaded the model".into()))
    }
}

impl Progress for Relay {
    fn start(&self, label: &str, total_bytes: u64) {
        self.send(Loading::Start(label.into(), total_bytes));
    }

    fn advance(&self, bytes: u64) {
        self.send(Loading::Advance(bytes));
    }

    fn finish(&self) {
        self.send(Loading::Finish);
    }
}
