//! Turning a row of logits into a token on the host. `cuda/sample.cu` makes the same choices without sorting.

use std::borrow::Cow;
use std::collections::HashMap;

use super::arithmetic::Draw;
use crate::numerics::{gumbel, noise_key};
use crate::{Picked, Sampling};

/// No noise lifts a token this far below the best one above it, and all such tokens together weigh nothing.
const HOPELESS: f32 = -30.0;

pub fn pick(Draw { logits, pick, history, position, mask }: Draw) -> Picked {
    let sampling = &*pick.sampling;
    let token = choose(&adjust(logits, sampling, history, mask), sampling, position);
    let Some(alternatives) = sampling.logprobs else {
        return Picked { token, logprob: None, top: Vec::new() };
    };
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let log_total = logits.iter().map(|logit| f64::from((logit - largest).exp())).sum::<f64>().ln() as f32;
    let logprob = |token: u32| logits[token as usize] - largest - log_total;
    let mut top: Vec<u32> = Vec::new();
    for (token, &logit) in (0..).zip(logits) {
        let place = top.partition_point(|&better| logits[better as usize] >= logit);
        if place < alternatives {
            top.insert(place, token);
            top.truncate(alternatives);
        }
    }
    let top = top.into_iter().map(|token| (token, logprob(token))).collect();
    Picked { token, logprob: pick.target.or(token).map(logprob), top }
}

/// Applies penalties, bias and mask.
fn adjust<'a>(
    logits: &'a [f32],
    sampling: &Sampling,
    history: impl Iterator<Item = u32>,
    mask: Option<&[u32]>,
) -> Cow<'a, [f32]> {
    let mut logits = Cow::from(logits);
    if sampling.has_penalties() {
        let mut times_in_reply: HashMap<u32, f32> = HashMap::new();
        for (position, token) in history.enumerate() {
            *times_in_reply.entry(token).or_default() += f32::from(position >= sampling.prompt_tokens);
        }
        for (token, times) in times_in_reply {
            let logit = &mut logits.to_mut()[token as usize];
            let repetition = sampling.repetition_penalty;
            *logit = if *logit > 0.0 { *logit / repetition } else { *logit * repetition };
            *logit -= times * sampling.frequency_penalty + times.min(1.0) * sampling.presence_penalty;
        }
    }
    for &(token, bias) in &sampling.bias {
        logits.to_mut()[token as usize] += bias;
    }
    if let Some(mask) = mask {
        for (token, logit) in logits.to_mut().iter_mut().enumerate() {
            if mask.get(token / 32).is_none_or(|word| word >> (token % 32) & 1 == 0) {
                *logit = f32::NEG_INFINITY;
            }
        }
    }
    logits
}

fn choose(logits: &[f32], sampling: &Sampling, position: usize) -> Option<u32> {
    let (best, largest) = first_largest((0..).zip(logits.iter().copied()))?;
    if sampling.temperature == 0.0 || largest == f32::INFINITY {
        return Some(best);
    }
    let floor = sampling.min_p.ln().max(HOPELESS);
    let scaled = logits.iter().map(|logit| (logit - largest) / sampling.temperature);
    let mut kept: Vec<(u32, f32)> = (0..).zip(scaled).filter(|&(_, score)| score >= floor).collect();
    let falling = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1);
    let keep_through = |kept: &mut Vec<(u32, f32)>, last: usize| {
        if let Some(&(_, least)) = kept.get(last) {
            kept.retain(|&(_, score)| score >= least);
        }
    };
    if let Some(last) = sampling.top_k.map(|top_k| (top_k as usize).saturating_sub(1)).filter(|&last| last < kept.len())
    {
        kept.select_nth_unstable_by(last, falling);
        keep_through(&mut kept, last);
    }
    if sampling.top_p < 1.0 {
        kept.sort_by(falling);
        let mass = |&(_, score): &(u32, f32)| f64::from(score.exp());
        let mut wanted = f64::from(sampling.top_p) * kept.iter().map(mass).sum::<f64>();
        let last = kept.iter().position(|token| {
            wanted -= mass(token);
            wanted <= 0.0
        });
        keep_through(&mut kept, last.unwrap_or(usize::MAX));
    }
    let key = noise_key(sampling.seed, position);
    first_largest(kept.into_iter().map(|(token, score)| (token, score + gumbel(key, token)))).map(|(token, _)| token)
}

/// Passes over NaN and negative infinity.
fn first_largest(scores: impl Iterator<Item = (u32, f32)>) -> Option<(u32, f32)> {
    let best = scores.fold((0, f32::NEG_INFINITY), |best, next| if next.1 > best.1 { next } else { best });
    (best.1 > f32::NEG_INFINITY).then_some(best)
}
