//! The launch of the sampler, and the way back for its results.

use std::collections::VecDeque;

use bytemuck::{Pod, Zeroable};

use super::Cuda;
use super::attention::Kv;
use super::buffers::{Rows, Scratch};
use super::compiler::Kernel;
use super::driver::{Allocation, Event, Pinned, Queue};
use super::launcher::{Launch, arguments};
use super::step::Step;
use crate::numerics::noise_key;
use crate::profile::Cost;
use crate::{Limits, MAX_TOP_LOGPROBS, Mask, Pick, Picked, Result};

/// The size of `Pick` in `cuda/sample.cu`.
pub const PICK_WORDS: usize = 15;

/// `Picked` in `cuda/sample.cu`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct RawPicked {
    token: u32,
    logprob: f32,
    top_tokens: [u32; MAX_TOP_LOGPROBS],
    top_logprobs: [f32; MAX_TOP_LOGPROBS],
}

/// What one step's picks need until they are collected.
struct Flight {
    results: Pinned,
    extras: Pinned,
    done: Event,
    /// For each pick, the alternatives to report and whether it has a target.
    wanted: Vec<(Option<usize>, bool)>,
}

pub struct Sampler {
    vocabulary: usize,
    /// A row of adjusted logits for each pick.
    adjusted: Rows<f32>,
    /// Each pick's mask offset, then biases, then masks.
    extras: Vec<u32>,
    device_extras: Scratch,
    wanted: Vec<(Option<usize>, bool)>,
    idle: Vec<Flight>,
    flying: VecDeque<Flight>,
}

impl Sampler {
    pub fn new(queue: &Queue, limits: &Limits) -> Result<Self> {
        // Room for a mask on every pick. Only a batch with vast biases as well makes it grow.
        let extras_bytes = 4 * (limits.picks * (1024 + limits.vocabulary.div_ceil(32))).next_power_of_two();
        let flight = || {
            let results = Pinned::new(limits.picks * size_of::<RawPicked>())?;
            Ok(Flight { results, extras: Pinned::new(extras_bytes)?, done: Event::new(false)?, wanted: Vec::new() })
        };
        let mut device_extras = Scratch::default();
        device_extras.reserve(queue, extras_bytes)?;
        Ok(Self {
            vocabulary: limits.vocabulary,
            adjusted: Rows::new(queue, limits.picks, limits.vocabulary)?,
            extras: Vec::new(),
            device_extras,
            wanted: Vec::new(),
            idle: vec![flight()?, flight()?],
            flying: VecDeque::new(),
        })
    }

    pub fn kernel() -> Kernel {
        Kernel::new("sample")
    }

    pub fn has_room(&self) -> bool {
        !self.idle.is_empty()
    }

    /// Starts a step of `picks` picks.
    pub fn begin(&mut self, picks: usize) {
        self.wanted.clear();
        self.extras.clear();
        self.extras.resize(picks, 0);
    }

    /// The next pick as the kernel reads it.
    pub fn encode(&mut self, pick: &Pick, row: usize, position: usize) -> [i32; PICK_WORDS] {
        let sampling = &*pick.sampling;
        let mut tokens = sampling.bias.iter().map(|&(token, _)| token).chain(pick.target);
        assert!(
            tokens.all(|token| (token as usize) < self.vocabulary),
            "biased and scored tokens are in the vocabulary"
        );
        let bias_at = self.extras.len();
        self.extras.extend(sampling.bias.iter().flat_map(|&(token, bias)| [token, bias.to_bits()]));
        let alternatives = sampling.logprobs.map(|count| count.min(MAX_TOP_LOGPROBS));
        self.wanted.push((alternatives, pick.target.is_some()));

        let (key, float) = (noise_key(sampling.seed, position), |value: f32| value.to_bits() as i32);
        [
            key as i32,
            (key >> 32) as i32,
            row as i32,
            pick.target.map_or(-1, |token| token as i32),
            float(if sampling.temperature > 0.0 { sampling.temperature.recip().min(1e30) } else { 0.0 }),
            sampling.top_k.map_or(0, |top_k| top_k.clamp(1, 1 << 30) as i32),
            float(sampling.top_p),
            float(sampling.min_p.ln()),
            float(sampling.repetition_penalty),
            float(sampling.frequency_penalty),
            float(sampling.presence_penalty),
            sampling.prompt_tokens as i32,
            bias_at as i32,
            sampling.bias.len() as i32,
            alternatives.map_or(-1, |count| count as i32),
        ]
    }

    /// Adds the masks to the extras, and queues their upload if there is anything in them.
    fn upload_extras(&mut self, queue: &Queue, masks: &[Mask], staged: &mut Pinned) -> Result<Option<&Allocation>> {
        let (picks, mask_words) = (self.wanted.len(), self.vocabulary.div_ceil(32));
        for mask in masks {
            let at = self.extras.len();
            self.extras[..picks][mask.pick] = at as u32;
            self.extras.extend_from_slice(&mask.allowed);
            self.extras.resize(at + mask_words, 0);
        }
        let words = self.extras.len();
        if words == picks {
            return Ok(None);
        }
        if staged.values::<u32>().len() < words {
            *staged = Pinned::new(8 * words)?;
        }
        staged.values()[..words].copy_from_slice(&self.extras);
        let extras = self.device_extras.reserve(queue, 4 * words.next_power_of_two())?;
        queue.write_pinned(extras, staged, 4 * words).map(|()| Some(extras))
    }
}

impl Cuda {
    pub(super) fn run_sample(&mut self, step: &mut Step, logits: &Rows<f32>, kv: &Kv, masks: &[Mask]) -> Result<()> {
        let _range = nvtx::range!("sample");
        let mut flight = step.sampler.idle.pop().expect("at most two steps are in flight");
        let extras =
            step.sampler.upload_extras(&self.launcher.queue, masks, &mut flight.extras)?.map(|extras| extras.address);
        if extras.is_some() {
            self.launcher.break_overlap();
        }
        let picks = step.sampler.wanted.len();
        // The count of rows says nothing here: a graph writes them without the host's help.
        let fit = 4 * picks * logits.stride() <= logits.memory.bytes && logits.width == step.limits.vocabulary;
        assert!(fit, "every pick has a row of logits");
        let (stride, width) = (logits.stride() as i32, logits.width as i32);
        let (history, adjusted) = (kv.check(step).history.address, step.sampler.adjusted.memory.address);
        // SAFETY: the assertions here and in `encode`; every output has a row for each pick within the limits.
        unsafe {
            self.launcher.launch(
                Launch::new(Sampler::kernel(), [picks, 1, 1], 1024),
                arguments![
                    step.tables.address,
                    step.picks(),
                    logits.memory.address,
                    stride,
                    width,
                    history,
                    extras.unwrap_or(0),
                    adjusted,
                    step.picked.address,
                    flight.results.address
                ],
                || Cost::moving("sample", 4 * picks * logits.width),
            )
        }?;
        flight.done.record(&self.launcher.queue)?;
        flight.wanted.clone_from(&step.sampler.wanted);
        step.sampler.flying.push_back(flight);
        Ok(())
    }

    pub(super) fn collect_picks(&mut self, sampler: &mut Sampler) -> Result<Vec<Picked>> {
        self.wait_for(&sampler.flying.front().expect("a step is in flight").done)?;
        let mut flight = sampler.flying.pop_front().expect("it was just waited for");
        let valid = |token: &u32| (*token as usize) < sampler.vocabulary;
        let decode = |(raw, &(alternatives, has_target)): (&RawPicked, &(Option<usize>, bool))| {
            let token = Some(raw.token).filter(valid);
            let top = raw.top_tokens.into_iter().zip(raw.top_logprobs).take(alternatives.unwrap_or(0));
            let logprob = (alternatives.is_some() && (has_target || token.is_some())).then_some(raw.logprob);
            Picked { token, logprob, top: top.filter(|(token, _)| valid(token)).collect() }
        };
        let picked = flight.results.values().iter().zip(&flight.wanted).map(decode).collect();
        sampler.idle.push(flight);
        Ok(picked)
    }
}
