//! The sampler: the same choices as the reference under every setting, and draws that follow the distribution.

use std::fmt;
use std::sync::Arc;

use super::{Block, Verdict, noise};
use crate::inspect::Inspect;
use crate::numerics::hash;
use crate::{
    Batch, Cut, Dense, Drafting, Heads, KvDtype, KvShape, Limits, MAX_TOP_LOGPROBS, MOST_DRAFTS, Mask, Part, Pick,
    Picked, Quant, Result, Sampling, Sequence, Stacking, Token, Values, Weights, Work,
};

const HEADS: Heads = Heads { query: 1, kv: 1, size: 64 };
/// The tokens before each pick, over two pages.
const HISTORY: usize = 20;
const EMBEDDING_WIDTH: usize = 192;
/// f32 sums over a vocabulary, in another order and with the GPU's approximate exponential, differ by about 1e-6.
const LOGPROB_TOLERANCE: f32 = 1e-4;

pub enum Case {
    /// So many picks, with the settings in turn, on a vocabulary of this size; and their embedding in the step after.
    Choices(usize, usize, Option<Quant>),
    /// The rows, positions and noise of two passes that draft after any number of right drafts.
    Accepting,
    /// Draws from fixed logits with this top-k, top-p and min-p, which keep the given number of tokens.
    Distribution(Option<u32>, f32, f32, usize),
}

impl fmt::Display for Case {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Choices(picks, vocabulary, _) => {
                write!(formatter, "sampling and embedding {picks} of {vocabulary} tokens")
            }
            Self::Accepting => write!(formatter, "accepting drafts"),
            Self::Distribution(top_k, top_p, min_p, _) => {
                write!(formatter, "distribution with top-k {}, top-p {top_p}, min-p {min_p}", top_k.unwrap_or(0))
            }
        }
    }
}

/// At the temperature of the draws, token `i` has a probability in proportion to `RATIO^i`.
const RATIO: f32 = 0.8;
const DRAW_VOCABULARY: usize = 24;
const DRAW_TEMPERATURE: f32 = 0.7;

pub fn cases() -> Vec<Case> {
    vec![
        Case::Choices(48, 128_256, None),
        // Few enough for the largest clusters.
        Case::Choices(12, 70_001, None),
        Case::Choices(48, 1001, Some(Quant::Int4 { group: 64 })),
        Case::Accepting,
        Case::Distribution(None, 1.0, 0.0, DRAW_VOCABULARY),
        Case::Distribution(Some(5), 1.0, 0.0, 5),
        // Six tokens hold 74% of the mass and seven 79%.
        Case::Distribution(None, 0.75, 0.0, 7),
        // 0.8^10 is 0.107. Of those eleven, the top eight; of which three hold 59% and four 71%.
        Case::Distribution(None, 1.0, 0.1, 11),
        Case::Distribution(Some(8), 0.6, 0.1, 4),
    ]
}

fn settings(vocabulary: usize, history: &[u32]) -> Vec<Sampling> {
    let hot = || Sampling { temperature: 0.9, prompt_tokens: 8, ..Sampling::default() };
    let favour = |bias| history[..7].iter().map(|&token| (token, bias)).collect();
    vec![
        Sampling { logprobs: Some(MAX_TOP_LOGPROBS), ..Sampling::default() },
        Sampling { logprobs: Some(0), ..hot() },
        Sampling { temperature: 1e-38, ..hot() },
        Sampling { top_k: Some(1), ..hot() },
        Sampling { top_k: Some(40), logprobs: Some(3), ..hot() },
        Sampling { top_k: Some(900), top_p: 0.5, ..hot() },
        Sampling { top_k: Some(5000), ..hot() },
        Sampling { top_p: 0.9, ..hot() },
        Sampling { top_p: 0.01, ..hot() },
        Sampling { top_p: 0.0, ..hot() },
        Sampling { min_p: 0.5, ..hot() },
        Sampling { repetition_penalty: 1.7, bias: favour(9.0), logprobs: Some(2), ..hot() },
        Sampling { repetition_penalty: 0.2, temperature: 0.0, ..hot() },
        Sampling { frequency_penalty: -2.0, presence_penalty: 1.0, bias: favour(12.0), ..hot() },
        Sampling { presence_penalty: 2.0, bias: favour(12.0), temperature: 0.0, ..hot() },
        Sampling { bias: (0..vocabulary as u32).map(|token| (token, f32::NEG_INFINITY)).collect(), ..hot() },
    ]
}

/// A pick as numbers: its token, its log-probability, then its alternatives; -1 for what is absent.
fn flatten(picked: &Picked) -> Vec<f32> {
    let top = picked.top.iter().flat_map(|&(token, logprob)| [token as f32, logprob]);
    [picked.token.map_or(-1.0, |token| token as f32), picked.logprob.unwrap_or(1.0)].into_iter().chain(top).collect()
}

fn limits(picks: usize, vocabulary: usize) -> Limits {
    Limits {
        tokens: picks * HISTORY,
        sequences: picks,
        picks,
        context_tokens: 32,
        vocabulary,
        heads: HEADS,
        drafts: false,
    }
}

impl Case {
    pub fn run<B: Inspect>(&self, backend: &mut B) -> Result<Vec<Block>> {
        match *self {
            Self::Choices(picks, vocabulary, quant) => choices(backend, picks, vocabulary, quant),
            Self::Accepting => accepting(backend),
            Self::Distribution(top_k, top_p, min_p, _) => {
                draws(backend, Sampling { temperature: DRAW_TEMPERATURE, top_k, top_p, min_p, ..Sampling::default() })
            }
        }
    }

    pub fn judge(&self, actual: &[Block], expected: &[Block]) -> Verdict {
        let &Self::Distribution(.., kept) = self else {
            let close = |(a, b): (&f32, &f32)| (a - b).abs() <= LOGPROB_TOLERANCE;
            let differs = |(a, b): &(&Block, &Block)| {
                a.values.len() != b.values.len() || !a.values.iter().zip(&b.values).all(close)
            };
            return match actual.iter().zip(expected).find(differs) {
                Some((a, b)) => {
                    Err(format!("{}: {:.4?} where {:.4?} was expected", a.label, &a.values[..2], &b.values[..2]))
                }
                None => Ok(format!("{} results agree", actual.len())),
            };
        };
        let counts = &actual[0].values;
        let draws: f32 = counts.iter().sum();
        if counts[kept..].iter().any(|&count| count > 0.0) {
            return Err(format!("tokens past the first {kept} were drawn: {counts:?}"));
        }
        let expected =
            |token: usize| draws * RATIO.powi(token as i32) * (1.0 - RATIO) / (1.0 - RATIO.powi(kept as i32));
        let chi_square: f32 = (0..kept).map(|token| (counts[token] - expected(token)).powi(2) / expected(token)).sum();
        // Five standard deviations above its mean.
        let (freedom, text) =
            ((kept - 1) as f32, format!("chi-square {chi_square:.1} over {kept} tokens and {draws} draws"));
        if chi_square < freedom + 5.0 * (2.0 * freedom).sqrt() { Ok(text) } else { Err(text) }
    }
}

fn choices<B: Inspect>(backend: &mut B, picks: usize, vocabulary: usize, quant: Option<Quant>) -> Result<Vec<Block>> {
    // Seven tokens, then repeats of them.
    let draw = |position: u64| {
        (hash(1, if position < 7 { position } else { hash(2, position) % 5 }) % vocabulary as u64) as u32
    };
    let history: Vec<u32> = (0..HISTORY as u64).map(draw).collect();
    let settings = settings(vocabulary, &history);
    let (first_token, rows) = (10, vocabulary - 20);
    let values = Values::Random { seed: 3, deviation: 1.0, first_row: 0 };
    let weights = Weights::Dense(Dense { values, rows, width: EMBEDDING_WIDTH, columns: 0..EMBEDDING_WIDTH, quant });
    let table = backend.load_matrix(&[Part { weights, bias: None }], Stacking::Rows)?;
    let mut step = backend.new_step(&limits(picks, vocabulary))?;
    let mut kv = backend.new_kv(KvShape { layers: 1, heads: HEADS, dtype: KvDtype::Bf16, pages: 2 * picks })?;
    let (mut embedded, mut logits) =
        (backend.new_sums(picks * HISTORY, EMBEDDING_WIDTH)?, backend.new_sums(picks, vocabulary)?);

    let sequence = |index: usize| {
        let sampling = Arc::new(Sampling {
            seed: index as u64,
            ..settings[(3 * settings.len() - picks + index) % settings.len()].clone()
        });
        let picks = vec![Pick { sampling, target: index.is_multiple_of(3).then_some(5) }];
        let pages = vec![2 * index as u32 + 1, 2 * index as u32];
        Sequence { start: 0, tokens: history.iter().map(|&token| Token::Known(token)).collect(), pages, picks }
    };
    let mut batch = Batch { sequences: (0..picks).map(sequence).collect() };
    let mask = |pick: usize| Mask {
        pick,
        allowed: (0..vocabulary as u64 / 40).map(|word| hash(pick as u64, word) as u32).collect(),
    };
    let masks: Vec<Mask> = (picks * 2 / 3..picks).map(mask).collect();
    // Rounded to bf16, these have many ties; the second term breaks them in every other row.
    let mut values = noise(4, picks * vocabulary, 3.0);
    for (index, (value, fine)) in values.iter_mut().zip(noise(5, picks * vocabulary, 1.0)).enumerate() {
        *value += fine * (index / vocabulary % 2) as f32 * 0.777;
    }
    backend.write_sums(&mut logits, &values)?;
    backend.load_step(&mut step, &batch)?;
    backend.embed(&step, &table, first_token, &mut kv, &mut embedded)?;
    backend.sample(&mut step, &logits, &kv, &masks)?;

    for (index, sequence) in batch.sequences.iter_mut().enumerate() {
        (sequence.start, sequence.tokens, sequence.picks) = (HISTORY, vec![Token::Picked(index as u32)], Vec::new());
    }
    backend.load_step(&mut step, &batch)?;
    backend.embed(&step, &table, first_token, &mut kv, &mut embedded)?;
    let block = |label, values: Vec<f32>| Block { label, width: values.len(), values };
    let picked = backend.collect(&mut step)?;
    let picked = picked.iter().enumerate().map(|(index, picked)| block(format!("pick {index}"), flatten(picked)));
    Ok(picked.chain([block("embeddings".into(), backend.read_sums(&embedded)?)]).collect())
}

/// Sequence `i` has `i` of its drafts right. Its picks in the draft steps are by noise alone, but for a penalty that
/// shows which tokens its pages hold up to there.
fn accepting<B: Inspect>(backend: &mut B) -> Result<Vec<Block>> {
    const VOCABULARY: usize = 40;
    const RUN: usize = 1 + MOST_DRAFTS;
    const PICKS: usize = RUN * RUN;
    let values = Values::Random { seed: 3, deviation: 1.0, first_row: 0 };
    let dense = Dense { values, rows: VOCABULARY, width: EMBEDDING_WIDTH, columns: 0..EMBEDDING_WIDTH, quant: None };
    let table = backend.load_matrix(&[Part { weights: Weights::Dense(dense), bias: None }], Stacking::Rows)?;
    let limits = Limits { drafts: true, ..limits(PICKS, VOCABULARY) };
    let mut main = backend.new_step(&limits)?;
    let mut kv = backend.new_kv(KvShape { layers: 1, heads: HEADS, dtype: KvDtype::Bf16, pages: 2 * RUN })?;
    let (mut embedded, mut logits) = (backend.new_sums(PICKS, EMBEDDING_WIDTH)?, backend.new_sums(PICKS, VOCABULARY)?);
    let run = |index: usize, start, tokens: Vec<Token>, picks, sampling| Sequence {
        start,
        tokens,
        pages: vec![2 * index as u32 + 1, 2 * index as u32],
        picks: vec![Pick { sampling: Arc::new(Sampling { seed: index as u64, ..sampling }), target: None }; picks],
    };

    let verified = |index| run(index, 12, vec![Token::Known(0); RUN], RUN, Sampling::default());
    let chosen = |pick: usize| pick * 7 % VOCABULARY;
    let rows = (0..PICKS * VOCABULARY).map(|at| f32::from(at % VOCABULARY == chosen(at / VOCABULARY)));
    backend.write_sums(&mut logits, &rows.collect::<Vec<_>>())?;
    backend.load_step(&mut main, &Batch { sequences: (0..RUN).map(verified).collect() })?;
    backend.sample(&mut main, &logits, &kv, &[])?;
    backend.collect(&mut main)?;

    let draft = |index: usize, at: usize| ((chosen(index * RUN + at) + usize::from(at == index)) % VOCABULARY) as u32;
    let cut = |index| Cut::new(index * RUN, (0..MOST_DRAFTS).map(|at| draft(index, at)).collect());
    let by_noise = Sampling { temperature: 1.0, presence_penalty: -1.5, ..Sampling::default() };
    let mut blocks = Vec::new();
    for pass in 0..2 {
        let sequence = |index: usize| match pass {
            0 => run(
                index,
                12,
                (0..RUN).map(|at| Token::Picked((index * RUN + at) as u32)).collect(),
                1,
                by_noise.clone(),
            ),
            _ => run(index, 12 + RUN, vec![Token::Picked((PICKS + index) as u32)], 1, by_noise.clone()),
        };
        let mut work = Work::from(Batch { sequences: (0..RUN).map(sequence).collect() });
        work.drafting = Drafting { first_pick: (1 + pass) * PICKS, lead: 1, cuts: (0..RUN).map(cut).collect() };
        let mut step = backend.new_draft_step(&main, &Limits { drafts: pass == 0, ..limits }, &[])?;
        backend.write_sums(&mut logits, &[0.0; RUN * VOCABULARY])?;
        backend.load_work(&mut step, &work)?;
        backend.embed(&step, &table, 0, &mut kv, &mut embedded)?;
        backend.sample(&mut step, &logits, &kv, &[])?;
        for (index, picked) in backend.collect(&mut step)?.iter().enumerate() {
            blocks.push(Block {
                label: format!("pass {pass} after {index} drafts"),
                width: 2,
                values: flatten(picked),
            });
        }
    }
    Ok(blocks)
}

/// How often each token is drawn, over several seeds and positions.
fn draws<B: Inspect>(backend: &mut B, sampling: Sampling) -> Result<Vec<Block>> {
    const SEEDS: usize = 128;
    const POSITIONS: usize = 16;
    let mut step = backend.new_step(&Limits { picks: SEEDS * POSITIONS, ..limits(SEEDS, DRAW_VOCABULARY) })?;
    let kv = backend.new_kv(KvShape { layers: 1, heads: HEADS, dtype: KvDtype::Bf16, pages: 1 })?;
    let mut logits = backend.new_sums(SEEDS * POSITIONS, DRAW_VOCABULARY)?;
    let row: Vec<f32> = (0..DRAW_VOCABULARY).map(|token| 3.0 + token as f32 * RATIO.ln() * DRAW_TEMPERATURE).collect();
    backend.write_sums(&mut logits, &row.repeat(SEEDS * POSITIONS))?;

    let mut counts = vec![0.0; DRAW_VOCABULARY];
    for round in 0..16 {
        let sequence = |seed: usize| {
            let sampling = Arc::new(Sampling { seed: (round * SEEDS + seed) as u64, ..sampling.clone() });
            let picks = vec![Pick { sampling, target: None }; POSITIONS];
            Sequence { start: 0, tokens: vec![Token::Known(0); POSITIONS], pages: vec![0], picks }
        };
        backend.load_step(&mut step, &Batch { sequences: (0..SEEDS).map(sequence).collect() })?;
        backend.sample(&mut step, &logits, &kv, &[])?;
        backend
            .collect(&mut step)?
            .iter()
            .filter_map(|picked| picked.token)
            .for_each(|token| counts[token as usize] += 1.0);
    }
    Ok(vec![Block { label: "counts".into(), width: DRAW_VOCABULARY, values: counts }])
}
