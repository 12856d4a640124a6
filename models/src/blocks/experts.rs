//! A mixture of experts. Each rank has the whole router, and some of every expert's width.

use warpline_kernels::Input::Normed;
use warpline_kernels::Output::Sums;
use warpline_kernels::{self as kernels, Addend, Backend, Mixed, Routing, Update};

use super::mlp;
use super::pass::{Needs, Pass};
use crate::loader::Loader;
use crate::shard::{InStack, Rectangle};
use crate::spec::{self, Linear};
use crate::{Result, Shard};

pub(crate) struct Experts<B: Backend> {
    bank: Bank<B>,
    norm: Option<B::Norm>,
    /// A shared expert whose width or format keeps it out of the others' stack, and the sums that get its result.
    apart: Option<(Bank<B>, usize)>,
}

/// Experts of one shape and format, with their router.
struct Bank<B: Backend> {
    routing: Routing,
    router: B::Matrix,
    scales: Option<B::Sums>,
    matrices: [B::Matrix; 2],
    logits: usize,
}

fn router_part(linear: &Linear) -> Rectangle {
    Rectangle { exact: true, ..Rectangle::whole(linear) }
}

/// Gate, up and down of each routed expert.
fn routed_parts(op: &spec::Experts, shard: Shard) -> impl Iterator<Item = Rectangle> {
    let [experts, hidden] = op.router.shape;
    (0..experts).flat_map(move |expert| {
        let linear = |part: usize, outputs, inputs| {
            Linear::new(format!("{}.{expert}.{}", op.name, op.parts[part]), outputs, inputs, op.bias)
        };
        let (gate, up, down) = (linear(0, op.width, hidden), linear(1, op.width, hidden), linear(2, hidden, op.width));
        let places = [("gate_up_proj", Some(0)), ("gate_up_proj", Some(1)), ("down_proj", None)];
        let parts = mlp::parts(&spec::Mlp { gate, up, down, activation: op.activation }, shard);
        parts.into_iter().zip(places).map(move |(part, (stack, half))| {
            let name = format!("{}.{stack}", op.name);
            Rectangle { stacked: Some(InStack { name, expert, experts, half, alternating: op.alternating }), ..part }
        })
    })
}

pub(super) fn parts(op: &spec::Experts, shard: Shard) -> Vec<Rectangle> {
    let shared = op.shared.iter().flat_map(|(mlp, gate)| mlp::parts(mlp, shard).into_iter().chain([router_part(gate)]));
    [router_part(&op.router)].into_iter().chain(routed_parts(op, shard)).chain(shared).collect()
}

impl<B: Backend> Experts<B> {
    pub fn forward(&self, pass: &mut Pass<B>, update: Update<B>) -> kernels::Result<()> {
        let bank = &self.bank;
        pass.b.linear(Normed(pass.stream), &bank.router, Sums(&mut pass.sums[bank.logits]))?;
        self.norm.iter().try_for_each(|norm| pass.read_through(norm))?;
        let layer = bank.layer(&pass.sums[bank.logits]);
        if pass.ranks == 1 && !pass.in_sum && self.apart.is_none() {
            return pass.b.experts(pass.step, layer, pass.stream, Mixed::Update(update));
        }
        pass.b.experts(pass.step, layer, pass.stream, Mixed::Sums(pass.partial))?;

        if let Some((bank, sums)) = &self.apart {
            assert!(update.norm.is_none() && !pass.in_sum, "two parts of an update can be added in turn");
            let [logits, sums] = pass.sums.get_disjoint_mut([bank.logits, *sums]).expect("the sums differ");
            pass.b.linear(Normed(pass.stream), &bank.router, Sums(logits))?;
            pass.b.experts(pass.step, bank.layer(logits), pass.stream, Mixed::Sums(sums))?;
            pass.b.all_reduce(sums)?;
            pass.b.update_stream(Addend::Sums(sums), Update::adding(None, 1.0, None), pass.stream)?;
        }
        pass.add_partial(update)
    }

    pub fn load(loader: &mut Loader<B>, needs: &mut Needs, op: &spec::Experts) -> Result<Self> {
        let (experts, shard) = (op.router.rows.len(), loader.shard);
        let mut routing = Routing::new(experts, op.chosen, op.normalized, false);
        let (mut router, mut parts) = (vec![router_part(&op.router)], routed_parts(op, shard).collect::<Vec<_>>());
        let mut apart = None;
        if let Some((mlp, gate)) = &op.shared {
            let own = mlp::parts(mlp, shard);
            let storage = |part| loader.source.storage(part, loader.settings.format.as_ref());
            routing.shared = own
                .iter()
                .zip(&parts)
                .all(|(own, routed)| own.shape == routed.shape && storage(own) == storage(routed));
            if routing.shared {
                router.push(router_part(gate));
                parts.extend(own);
            } else {
                let bank = Bank::load(loader, needs, op, Routing::new(0, 0, true, true), &[router_part(gate)], &own)?;
                apart = Some((bank, needs.sums("shared expert", op.router.shape[1])));
            }
        }
        let mut bank = Bank::load(loader, needs, op, routing, &router, &parts)?;
        bank.scales = op.scales.as_ref().map(|name| loader.constants(name, experts, 0..experts)).transpose()?;
        Ok(Self { bank, norm: op.norm.as_ref().map(|norm| loader.norm(norm)).transpose()?, apart })
    }
}

impl<B: Backend> Bank<B> {
    fn layer<'a>(&'a self, logits: &'a B::Sums) -> kernels::Experts<'a, B> {
        kernels::Experts::new(self.routing, logits, self.scales.as_ref(), &self.matrices)
    }

    fn load(
        loader: &mut Loader<B>,
        needs: &mut Needs,
        op: &spec::Experts,
        routing: Routing,
        router: &[Rectangle],
        parts: &[Rectangle],
    ) -> Result<Self> {
        let (each, count) = (parts.as_chunks::<3>().0, parts.len() / 3);
        let gate_up: Vec<_> = each.iter().flat_map(|[gate, up, _]| [gate.clone(), up.clone()]).collect();
        let down: Vec<_> = each.iter().map(|[.., down]| down.clone()).collect();
        let matrices = [loader.stack(&gate_up, Some(op.activation), count)?, loader.stack(&down, None, count)?];
        let expert_bytes = matrices.iter().map(B::matrix_bytes).sum::<usize>() / count;
        loader.layer_bytes += if routing.shared { expert_bytes } else { 0 };
        loader.expert_bytes.extend((routing.experts > 0).then_some(expert_bytes));
        Ok(Self {
            routing,
            router: loader.matrix(router)?,
            scales: None,
            matrices,
            logits: needs.sums("router", count),
        })
    }
}
