//! The launches of a mixture of experts. No routing visits the host, so every grid is sized for the most that it could be.
//!
//! A few tokens take `route` and two GEMVs, which find their inputs through the visits. Many are sorted by expert and
//! copied side by side, so that the two tiled products read them as they would any other.

use half::bf16;

use super::Cuda;
use super::arguments::{Choice, Destination, ExpertTile, GatherArguments, RouteArguments, Visit};
use super::buffers::{Fp8Inputs, Results, Stream, View};
use super::compiler::Kernel;
use super::launcher::Launch;
use super::matrix::Band;
use super::products::{Inputs, Routed, Written};
use super::residual::Terms;
use super::step::Step;
use super::tiles::{NARROWEST_TILE, WIDEST_TILE, bucket};
use crate::profile::Cost;
use crate::{Error, Experts, Input, Mixed, Result, Routing};

/// What `route` and `sort_routes` take.
const MOST_SLOTS: usize = 16;
const MOST_EXPERTS: usize = 1023;

fn kernel(name: &'static str, routing: Routing) -> Kernel {
    Kernel::new(name).given([
        ("EXPERTS", routing.experts),
        ("CHOSEN", routing.chosen),
        ("SHARED", routing.shared.into()),
    ])
}

impl Cuda {
    pub(super) fn run_experts(
        &mut self,
        step: &Step,
        layer: Experts<Self>,
        stream: &mut Stream,
        to: Mixed<Self>,
    ) -> Result<()> {
        let (Experts { routing, logits, scales, gate_up, down }, tokens) = (&layer, stream.x.count);
        assert!(tokens <= step.shape.tokens, "the stream is this step's, or that of its picks");
        if routing.slots() > MOST_SLOTS || routing.experts > MOST_EXPERTS {
            return Err(Error::Unsupported(format!(
                "the GPU kernels take up to {MOST_SLOTS} of {MOST_EXPERTS} experts for a token\n  --device cpu takes any"
            )));
        }
        let all = routing.experts + usize::from(routing.shared);
        assert_eq!([logits.width, gate_up.experts, down.experts], [all; 3], "each expert has a logit and its matrices");
        assert_eq!(
            [logits.count, down.inputs, down.outputs],
            [tokens, gate_up.outputs, stream.x.width],
            "experts fit the stream"
        );
        assert!(scales.is_none_or(|scales| scales.width == routing.experts), "each expert has a scale");

        let is_reordered = [gate_up, down].iter().any(|matrix| matrix.segments[0].order.is_some());
        let visit_tokens = self.target.visit_tokens(*routing, tokens).filter(|_| !is_reordered);
        let (rows, few) = (tokens * routing.slots(), visit_tokens.is_some());
        let most_visits = visit_tokens.map_or(0, |width| rows.min(all + rows / width));
        let (visit_bytes, tile_bytes) =
            (most_visits * size_of::<Visit>(), (all + rows / NARROWEST_TILE) * size_of::<ExpertTile>());
        let scratch = match &mut self.profiled_routes {
            Some(of_layers) => of_layers.entry(gate_up.first_expert().argument.codes).or_default(),
            None => &mut self.scratch.routes,
        };
        let bytes = visit_bytes + tile_bytes + rows * size_of::<Choice>();
        let routes = scratch.reserve(&self.launcher.queue, bytes)?.address;
        let arguments = RouteArguments {
            token_rows: step.address(step.groups[0].rows_at),
            logits: logits.memory.address,
            scales: scales.map_or(0, |scales| scales.memory.address),
            visits: routes,
            tiles: routes + visit_bytes as u64,
            choices: routes + (visit_bytes + tile_bytes) as u64,
            experts_read: step.sampler.experts_read.address,
            logit_stride: logits.stride() as i32,
            tokens: tokens as i32,
            most_visits: most_visits as i32,
        };
        let block_tokens = if few { tokens.next_power_of_two() } else { 16 };
        let warps = block_tokens.min(32);
        let route = kernel("route", *routing).given([
            ("NORMALIZED", routing.normalized.into()),
            ("WARPS", warps),
            ("ROUNDS", block_tokens / warps),
            ("VISIT_TOKENS", visit_tokens.unwrap_or(0)),
        ]);
        // SAFETY: the assertions above, and the routes were just sized.
        unsafe {
            self.launcher.launch(
                Launch::new(route, [tokens.div_ceil(block_tokens), 1, 1], 32 * warps),
                arguments,
                || Cost::moving("route", logits.view().bytes()),
            )
        }?;

        let inputs = Inputs::of(Input::Normed(stream), gate_up);
        let inputs = Inputs { fp8: inputs.fp8.filter(|_| !is_reordered), ..inputs };
        let terms = match visit_tokens {
            Some(width) => self.visit_experts(&layer, inputs, arguments, width)?,
            None => self.tile_experts(&layer, inputs, arguments)?,
        };
        match to {
            Mixed::Update(update) => self.add_terms(terms, update, stream),
            Mixed::Sums(sums) => {
                assert_eq!(sums.rewrite(tokens).stride, stream.x.stride(), "a mixture is as wide as the stream");
                self.sum_terms(terms, sums)
            }
        }
    }

    /// Leaves a weighted matrix for each slot.
    fn visit_experts(
        &mut self,
        layer: &Experts<Self>,
        inputs: Inputs,
        routes: RouteArguments,
        visit_tokens: usize,
    ) -> Result<Terms> {
        let (tokens, slots) = (routes.tokens as usize, layer.routing.slots());
        let [gate_up, down] = [layer.gate_up, layer.down].map(|matrix| matrix.first_expert());
        let results = self.scratch.splits.rows(&self.launcher.queue, slots, tokens, inputs.values.stride)?;
        let rows = tokens * slots;
        let routed = Routed {
            list: routes.visits,
            most: routes.most_visits as usize,
            experts: layer.routing.expected(tokens),
            rows,
        };
        let visits = layer.routing.expected(tokens.next_power_of_two());
        let inner = self.scratch.inner.rows(&self.launcher.queue, 1, rows, gate_up.shape.rows / 2)?;
        let products = [
            (inputs, gate_up, Written::Gated, Results::Bf16(inner)),
            (Inputs::plain(inner), down, Written::F32, Results::F32(results)),
        ];
        products.into_iter().try_for_each(|(inputs, band, written, results)| {
            let ((values, stride), plan) =
                (results.address_and_stride(), self.target.routed_gemv(band.shape, visit_tokens, visits));
            self.launch_gemv(inputs, band, written, Destination { values, stride, ..Default::default() }, plan, routed)
        })?;
        Ok(Terms::Parts(Results::F32(results), slots))
    }

    fn tile_experts(&mut self, layer: &Experts<Self>, inputs: Inputs, routes: RouteArguments) -> Result<Terms> {
        let (routing, tokens, queue) = (layer.routing, routes.tokens as usize, &self.launcher.queue);
        let [gate_up, down] = [layer.gate_up, layer.down].map(|matrix| matrix.first_expert());
        let rows = tokens * routing.slots();
        let sorted = self.scratch.pieces.rows(queue, 1, rows, inputs.values.stride)?;
        let inner = self.scratch.inner.rows(queue, 1, rows, gate_up.shape.rows / 2)?;
        let chosen_rows = bucket(tokens) * routing.chosen.max(1);
        let tile =
            |band: Band, has_fp8| self.target.routed_tile(band.shape, chosen_rows, routing.experts.max(1), has_fp8);
        let (first, second) = (tile(gate_up, inputs.fp8.is_some()), tile(down, false));
        let most = rows.min(layer.down.experts + rows / first.tokens);
        let routed = Routed { list: routes.tiles, most, experts: routing.expected(tokens), rows };

        let sort = Launch::new(kernel("sort_routes", routing).given([("TOKENS", first.tokens)]), [1, 1, 1], 1024);
        // SAFETY: the routes have room for a tile of each expert and one for every narrowest tile's rows.
        unsafe { self.launcher.launch(sort, routes, || Cost::moving("sort_routes", rows * size_of::<Choice>())) }?;
        let gathered =
            self.gather_rows(Inputs { fp8: inputs.fp8.filter(|_| first.fp8_input), ..inputs }, routes, sorted)?;
        let products = [(gathered, layer.gate_up, first, inner), (Inputs::plain(inner), layer.down, second, sorted)];
        for (from, matrix, tile, to) in products {
            let from = self.reorder(from, &matrix.segments[0], routes.choices)?;
            self.launch_gemm(from, matrix.first_expert(), tile, Results::Bf16(to), routed)?;
        }
        Ok(Terms::Experts { sorted, choices: routes.choices, slots: routing.slots() })
    }

    /// Copies each token's inputs to its experts' rows. If they are at hand in e4m3, only those are copied.
    fn gather_rows(&mut self, inputs: Inputs, routes: RouteArguments, sorted: View<bf16>) -> Result<Inputs> {
        let mut arguments = GatherArguments {
            choices: routes.choices,
            by_token: inputs.values.address,
            by_expert: sorted.address,
            row_bytes: 2 * sorted.stride as i32,
            norm: inputs.norm,
            ..Default::default()
        };
        let (mut gathered, queue, tokens) = (Inputs::plain(sorted), &self.launcher.queue, inputs.values.count);
        if let Some(from) = inputs.fp8 {
            let codes = self.scratch.fp8_inputs.rows(queue, 1, sorted.count, sorted.stride)?;
            let scales = self.scratch.token_scales.reserve(queue, 4 * (sorted.count + WIDEST_TILE))?.address;
            (arguments.by_token, arguments.token_scales) = (from.codes.address, from.scales);
            (arguments.by_expert, arguments.sorted_scales) = (codes.address, scales);
            (arguments.row_bytes, gathered.fp8) = (codes.stride as i32, Some(Fp8Inputs { codes, scales }));
        }
        let launch =
            Launch::new(Kernel::new("gather_rows").given([("SLOTS", sorted.count / tokens)]), [tokens, 1, 1], 256);
        let cost = || Cost::moving("gather_rows", sorted.count * arguments.row_bytes as usize);
        // SAFETY: the inputs and the sorted rows share one padded width, and every choice has a sorted row.
        unsafe { self.launcher.launch(launch, arguments, cost) }.map(|()| gathered)
    }
}
