//! Which tokens each expert gets, on the host.

use super::rows::Rows;
use crate::Routing;

/// For each expert, its tokens in order, each with its weight.
pub fn route(routing: Routing, logits: &Rows, scales: Option<&[f32]>) -> Vec<Vec<(usize, f32)>> {
    let mut visits = vec![Vec::new(); routing.experts + usize::from(routing.shared)];
    assert_eq!(logits.width, visits.len(), "each expert has a logit");
    for (token, row) in logits.iter().enumerate() {
        let mut ranked: Vec<(usize, f32)> = row[..routing.experts].iter().copied().enumerate().collect();
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        let weight = |&(_, logit): &(usize, f32)| (logit - ranked[0].1).exp();
        let counted = if routing.normalized { routing.chosen } else { routing.experts };
        let total: f32 = ranked[..counted].iter().map(weight).sum();
        for chosen @ &(expert, _) in &ranked[..routing.chosen] {
            visits[expert].push((token, weight(chosen) / total * scales.map_or(1.0, |scales| scales[expert])));
        }
        if routing.shared {
            visits[routing.experts].push((token, 1.0 / (1.0 + (-row[routing.experts]).exp())));
        }
    }
    visits
}
