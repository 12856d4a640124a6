//! From a checkpoint's tensor names to a backend's matrices.

use std::ops::Range;

use warpline_kernels::{Backend, Dense, Part, Stacking, Values, Weights};

use crate::checkpoint::{Source, Tensors, random};
use crate::shard::Slices;
use crate::{Checkpoint, Config, Progress, Quantize, Result, Shard};

const EMBEDDING: &str = "model.embed_tokens";
const HEAD: &str = "lm_head";

/// A rank's rectangle of one linear layer.
#[derive(Clone, Debug)]
pub(crate) struct Block {
    /// What the names of the layer's tensors start with.
    pub name: String,
    /// Outputs and inputs of the whole layer.
    pub shape: [usize; 2],
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    pub bias: bool,
}

impl Block {
    fn weight_count(&self) -> usize {
        self.rows.len() * self.columns.len()
    }
}

/// A layer's four matrices: QKV and gate/up are split by rows, and the two that follow them by columns.
fn layer_blocks(config: &Config, slices: &Slices, rank: usize, layer: usize) -> [(Vec<Block>, Stacking); 4] {
    let Config { hidden, intermediate, heads, .. } = *config;
    let (query, kv) = (heads.query * heads.size, heads.kv * heads.size);
    let block = |name, shape, rows, columns, bias| {
        let name = format!("model.layers.{layer}.{name}");
        Block { name, shape, rows, columns, bias }
    };
    let by_rows =
        |name, height, rows: &Range<usize>, bias| block(name, [height, hidden], rows.clone(), 0..hidden, bias);
    // The ranks' results are summed, so only one of them may add the bias.
    let by_columns = |name, width, columns: &Range<usize>, bias| {
        (vec![block(name, [hidden, width], 0..hidden, columns.clone(), bias && rank == 0)], Stacking::Rows)
    };
    let qkv = vec![
        by_rows("self_attn.q_proj", query, &slices.query, config.qkv_bias),
        by_rows("self_attn.k_proj", kv, &slices.kv, config.qkv_bias),
        by_rows("self_attn.v_proj", kv, &slices.kv, config.qkv_bias),
    ];
    let gate_up =
        ["mlp.gate_proj", "mlp.up_proj"].map(|name| by_rows(name, intermediate, &slices.intermediate, config.mlp_bias));
    [
        (qkv, Stacking::Rows),
        by_columns("self_attn.o_proj", query, &slices.query, config.out_bias),
        (gate_up.into(), Stacking::SwiGlu),
        by_columns("mlp.down_proj", intermediate, &slices.intermediate, config.mlp_bias),
    ]
}

fn table_block(config: &Config, slices: &Slices, name: &str) -> Block {
    let shape = [config.vocabulary, config.hidden];
    Block { name: name.to_owned(), shape, rows: slices.vocabulary.clone(), columns: 0..config.hidden, bias: false }
}

/// About how many bytes a block takes once it is loaded.
fn loaded_bytes(config: &Config, block: &Block, quantize: Quantize) -> usize {
    let bits = match &config.format {
        Some(format) if block.name.starts_with("model.layers.") => format.bits_per_weight(),
        _ => quantize.bits_per_weight(block.shape[1]),
    };
    (block.weight_count() as f64 * bits / 8.0) as usize
}

impl Checkpoint {
    /// About how much of a device's memory one rank's weights will take. Zero if the model cannot be split that way.
    pub fn weight_bytes(&self, shard: Shard, quantize: Quantize) -> usize {
        let config = self.config();
        let Ok(slices) = config.slices(shard) else { return 0 };
        let table = loaded_bytes(config, &table_block(config, &slices, EMBEDDING), Quantize::default());
        let blocks = layer_blocks(config, &slices, shard.rank, 0).into_iter().flat_map(|(blocks, _)| blocks);
        let layer: usize = blocks.map(|block| loaded_bytes(config, &block, quantize)).sum();
        config.layers * layer + if config.tied_head { table } else { 2 * table }
    }
}

/// Loads one rank's weights, and reports its progress until it is dropped.
pub(crate) struct Loader<'a> {
    config: &'a Config,
    source: &'a Source,
    slices: Slices,
    rank: usize,
    quantize: Quantize,
    progress: &'a dyn Progress,
}

impl<'a> Loader<'a> {
    pub fn start(
        checkpoint: &'a Checkpoint,
        shard: Shard,
        quantize: Quantize,
        progress: &'a dyn Progress,
    ) -> Result<Self> {
        let config = checkpoint.config();
        let slices = config.slices(shard)?;
        quantize.check(config)?;
        if shard.rank == 0 {
            quantize.warn_of_substitutes(config);
        }
        progress.start("Loading weights", checkpoint.weight_bytes(shard, quantize) as u64);
        Ok(Self { config, source: checkpoint.source(), slices, rank: shard.rank, quantize, progress })
    }

    /// The embedding table, and the output head unless it is the same matrix. Neither is quantized while loading.
    pub fn embedding_and_head<B: Backend>(&self, b: &mut B) -> Result<(B::Matrix, Option<B::Matrix>)> {
        let (mut embedding, mut tied) = (EMBEDDING, self.config.tied_head);
        if let (true, Source::Files { tensors, .. }) = (tied, self.source) {
            // As in transformers: either name will do for tied weights, and two that differ are not tied after all.
            match [EMBEDDING, HEAD].map(|name| tensors.find(&format!("{name}.weight"))) {
                [None, Some(_)] => embedding = HEAD,
                [Some(table), Some(head)] => tied = table.equals(&head),
                [_, None] => {}
            }
        }
        let mut table =
            |name| self.matrix(b, &[table_block(self.config, &self.slices, name)], Stacking::Rows, Quantize::default());
        Ok((table(embedding)?, (!tied).then(|| table(HEAD)).transpose()?))
    }

    /// QKV, output, gate/up and down.
    pub fn layer<B: Backend>(&self, b: &mut B, layer: usize) -> Result<[B::Matrix; 4]> {
        let [qkv, out, gate_up, down] = layer_blocks(self.config, &self.slices, self.rank, layer);
        let mut load = |(blocks, stacking): (Vec<Block>, Stacking)| self.matrix(b, &blocks, stacking, self.quantize);
        Ok([load(qkv)?, load(out)?, load(gate_up)?, load(down)?])
    }

    pub fn norm<B: Backend>(&self, b: &mut B, name: &str, width: usize) -> Result<B::Norm> {
        let weights = self.vector(&format!("{name}.weight"), width, 1.0)?;
        Ok(b.load_norm(&weights, self.config.norm_epsilon)?)
    }

    fn matrix<B: Backend>(
        &self,
        b: &mut B,
        blocks: &[Block],
        stacking: Stacking,
        quantize: Quantize,
    ) -> Result<B::Matrix> {
        let parts = blocks.iter().map(|block| self.part(block, quantize)).collect::<Result<Vec<_>>>()?;
        let matrix = b.load_matrix(&parts, stacking)?;
        for block in blocks {
            if let Source::Files { tensors, .. } = self.source {
                tensors.release(&block.name);
            }
            self.progress.advance(loaded_bytes(self.config, block, quantize) as u64);
        }
        Ok(matrix)
    }

    fn part(&self, block: &Block, quantize: Quantize) -> Result<Part<'a>> {
        let [height, width] = block.shape;
        let dense = |values| {
            let (rows, columns) = (block.rows.len(), block.columns.clone());
            Weights::Dense(Dense { values, rows, width, columns, quant: quantize.for_width(width) })
        };
        let weights = match (self.source, &self.config.format) {
            (Source::Random, _) => dense(random::matrix(block)),
            (Source::Files { tensors, .. }, Some(format))
                if block.name != EMBEDDING && format.packs(tensors, block) =>
            {
                Weights::Quantized(format.unpack(tensors, block)?)
            }
            (Source::Files { tensors, .. }, _) => dense(stored_rows(tensors, block)?),
        };
        let bias = block.bias.then(|| self.vector(&format!("{}.bias", block.name), height, 0.0)).transpose()?;
        Ok(Part { weights, bias: bias.map(|bias| bias[block.rows.clone()].to_vec()) })
    }

    /// A random one has its values around `centre`.
    fn vector(&self, name: &str, length: usize, centre: f32) -> Result<Vec<f32>> {
        match self.source {
            Source::Files { tensors, .. } => tensors.get(name)?.shaped(&[length])?.floats(),
            Source::Random => Ok(random::vector(name, length, centre)),
        }
    }
}

impl Drop for Loader<'_> {
    fn drop(&mut self) {
        self.progress.finish();
    }
}

/// The block's rows, where they lie in the mapped file.
fn stored_rows<'a>(tensors: &'a Tensors, block: &Block) -> Result<Values<'a>> {
    let tensor = tensors.get(&format!("{}.weight", block.name))?.shaped(&block.shape)?;
    let dtype = tensor.float_type()?;
    let row_bytes = block.shape[1] * dtype.size();
    let range = block.rows.start * row_bytes..block.rows.end * row_bytes;
    if block.columns.len() == block.shape[1] {
        tensor.prefetch(range.clone());
    }
    Ok(Values::Stored { dtype, bytes: &tensor.bytes()[range] })
}
