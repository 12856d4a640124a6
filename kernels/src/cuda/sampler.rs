//! A step's picks on their way to the device, and the way back for their results.

use std::collections::VecDeque;

use super::arguments;
use super::buffers::{Rows, Scratch};
use super::compiler::Kernel;
use super::driver::{Address, Allocation, Event, Pinned, Queue};
use crate::numerics::noise_key;
use crate::{Limits, MAX_TOP_LOGPROBS, Mask, Pick, Picked, Result};

const TWO_STEPS: &str = "at most two steps are in flight";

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
    pub adjusted: Rows<f32>,
    /// Each pick's mask offset, then biases, then masks.
    extras: Vec<u32>,
    device_extras: Scratch,
    wanted: Vec<(Option<usize>, bool)>,
    idle: Vec<Flight>,
    flying: VecDeque<Flight>,
    /// A count that the routers raise, which comes back with the picks.
    pub experts_read: Allocation,
    /// The same as of the last step that was collected, without wrapping.
    pub experts_collected: u64,
}

impl Sampler {
    pub fn new(queue: &Queue, limits: &Limits) -> Result<Self> {
        // Room for a mask on every pick. Only a batch with vast biases as well makes it grow.
        let extras_bytes = 4 * (limits.picks * (1024 + limits.vocabulary.div_ceil(32))).next_power_of_two();
        let flight = || {
            let results = Pinned::new(limits.picks * size_of::<arguments::Picked>())?;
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
            experts_read: queue.allocate(size_of::<u32>())?,
            experts_collected: 0,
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
    pub fn encode(&mut self, pick: &Pick, row: usize, position: usize) -> arguments::Pick {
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

        let key = noise_key(sampling.seed, position);
        arguments::Pick {
            noise_key: [key as u32, (key >> 32) as u32],
            row: row as i32,
            target: pick.target.map_or(-1, |token| token as i32),
            inverse_temperature: if sampling.temperature > 0.0 { sampling.temperature.recip().min(1e30) } else { 0.0 },
            top_k: sampling.top_k.map_or(0, |top_k| top_k.clamp(1, 1 << 30) as i32),
            top_p: sampling.top_p,
            log_min_p: sampling.min_p.ln(),
            repetition_penalty: sampling.repetition_penalty,
            frequency_penalty: sampling.frequency_penalty,
            presence_penalty: sampling.presence_penalty,
            prompt_tokens: sampling.prompt_tokens as i32,
            bias: bias_at as i32,
            bias_count: sampling.bias.len() as i32,
            top_logprobs: alternatives.map_or(-1, |count| count as i32),
        }
    }

    /// The picks that were encoded since [`begin`](Self::begin).
    pub fn picks(&self) -> usize {
        self.wanted.len()
    }

    /// Where the kernel puts this step's results.
    pub fn results(&self) -> Address {
        self.idle.last().expect(TWO_STEPS).results.address
    }

    /// Adds the masks to the extras, and queues their upload if there is anything in them.
    pub fn upload_extras(&mut self, queue: &Queue, masks: &[Mask]) -> Result<Option<Address>> {
        let staged = &mut self.idle.last_mut().expect(TWO_STEPS).extras;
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
        queue.write_pinned(extras, staged, 4 * words).map(|()| Some(extras.address))
    }

    /// Notes that the step's kernel was queued.
    pub fn send_off(&mut self, queue: &Queue) -> Result<()> {
        let mut flight = self.idle.pop().expect(TWO_STEPS);
        flight.done.record(queue)?;
        flight.wanted.clone_from(&self.wanted);
        self.flying.push_back(flight);
        Ok(())
    }

    /// The picks of the oldest step in flight, once `wait` has seen it end.
    pub fn collect(&mut self, wait: impl FnOnce(&Event) -> Result<()>) -> Result<Vec<Picked>> {
        wait(&self.flying.front().expect("a step is in flight").done)?;
        let mut flight = self.flying.pop_front().expect("it was just waited for");
        if !flight.wanted.is_empty() {
            let count = flight.results.values::<arguments::Picked>()[0].experts_read;
            self.experts_collected += u64::from(count.wrapping_sub(self.experts_collected as u32));
        }
        let valid = |token: &u32| (*token as usize) < self.vocabulary;
        let decode = |(raw, &(alternatives, has_target)): (&arguments::Picked, &(Option<usize>, bool))| {
            let token = Some(raw.token).filter(valid);
            let top = raw.top_tokens.into_iter().zip(raw.top_logprobs).take(alternatives.unwrap_or(0));
            let logprob = (alternatives.is_some() && (has_target || token.is_some())).then_some(raw.logprob);
            Picked { token, logprob, top: top.filter(|(token, _)| valid(token)).collect() }
        };
        let picked = flight.results.values().iter().zip(&flight.wanted).map(decode).collect();
        self.idle.push(flight);
        Ok(picked)
    }
}
