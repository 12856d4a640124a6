//! Which rank runs where.

use std::num::NonZero;
use std::thread;

use serde::{Deserialize, Serialize};

use crate::{Config, Error, Result};

/// The checked placement of a group's ranks. Those on this machine come first.
pub(crate) struct Layout {
    pub ranks: usize,
    /// The card of each rank on this machine.
    pub cards: Vec<usize>,
    threads: Option<usize>,
}

/// One rank's part of a machine.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Seat {
    /// `None` is the CPU.
    pub card: Option<usize>,
    /// The ranks that draw on the same memory, this one included.
    pub sharers: usize,
    pub threads: usize,
}

impl Seat {
    /// A device that no other rank is known to use.
    pub fn alone(card: Option<usize>, threads: Option<usize>) -> Self {
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        // More threads than this only wait for each other, and a mistyped count would exhaust the system.
        Self { card, sharers: 1, threads: threads.unwrap_or(cores).clamp(1, 16 * cores) }
    }

    /// The device, as messages name it.
    pub fn place(&self) -> String {
        self.card.map_or("in this machine's memory".to_owned(), |card| format!("on GPU {card}"))
    }
}

impl Layout {
    pub fn new(config: &Config) -> Result<Self> {
        const MOST_RANKS: usize = 256;
        let (ranks, options) = (config.tp, &config.ranks);
        let refuse = |message: String| Err(Error::Config(message));
        if !(1..=MOST_RANKS).contains(&ranks) {
            return refuse(format!("--tp must be from 1 to {MOST_RANKS}, not {ranks}"));
        }
        let named = config.devices.as_ref().map(Vec::len);
        let local = match (&options.listen, options.local_ranks) {
            (Some(_), _) if options.shard_alone => {
                return refuse("--shard-alone runs no workers: drop --listen".into());
            }
            (Some(_), local) => local.or(named).unwrap_or(1),
            (None, Some(_)) => return refuse("--local-ranks needs --listen, where the other ranks join".into()),
            (None, None) if options.shard_alone => 1,
            (None, None) => ranks,
        };
        if options.listen.is_some() && !(1..ranks).contains(&local) {
            return refuse(format!(
                "with --listen, some ranks run here and some elsewhere, but --tp is {ranks} and {local} would run \
                 here: give --tp the total over all machines"
            ));
        }
        if let Some(named) = named.filter(|&named| named != local) {
            return refuse(format!("--devices names {named} card(s) for {local} rank(s): name one for each rank here"));
        }
        let cards = config.devices.clone().unwrap_or_else(|| (0..local).collect());
        Ok(Self { ranks, cards, threads: config.threads })
    }

    /// The seat of a rank on this machine.
    pub fn seat(&self, rank: usize, on_gpu: bool) -> Seat {
        let card = self.cards[rank];
        let sharers = self.cards.iter().filter(|&&other| !on_gpu || other == card).count();
        let whole = Seat::alone(on_gpu.then_some(card), self.threads);
        Seat { sharers, threads: (whole.threads / sharers).max(1), ..whole }
    }

    pub fn is_all_local(&self) -> bool {
        self.cards.len() == self.ranks
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::RankOptions;

    fn layout(tp: usize, devices: Option<&[usize]>, listen: bool, local_ranks: Option<usize>) -> Result<Layout> {
        let ranks = RankOptions { listen: listen.then(String::new), local_ranks, ..RankOptions::default() };
        Layout::new(&Config { tp, devices: devices.map(<[_]>::to_vec), threads: Some(6), ranks, ..Config::default() })
    }

    #[test]
    fn local_ranks_take_the_first_cards_unless_named() {
        assert_eq!(layout(3, None, false, None).unwrap().cards, [0, 1, 2]);
        assert_eq!(layout(2, Some(&[5, 3]), false, None).unwrap().cards, [5, 3]);
        assert_eq!(layout(4, None, true, None).unwrap().cards, [0]);
        assert_eq!(layout(4, None, true, Some(2)).unwrap().cards, [0, 1]);
        assert_eq!(layout(4, Some(&[2, 3]), true, None).unwrap().cards, [2, 3]);
    }

    #[test]
    fn ranks_share_a_card_named_twice_and_always_the_cpu() {
        let layout = layout(3, Some(&[0, 1, 0]), false, None).unwrap();
        assert_eq!([0, 1, 2].map(|rank| layout.seat(rank, true).sharers), [2, 1, 2]);
        let seat = layout.seat(1, false);
        assert_eq!((seat.card, seat.sharers, seat.threads), (None, 3, 2));
    }

    #[test]
    fn counts_that_disagree_are_refused() {
        for (layout, says) in [
            (layout(0, None, false, None), "--tp must be"),
            (layout(2, Some(&[0]), false, None), "1 card(s) for 2 rank(s)"),
            (layout(1, Some(&[]), false, None), "0 card(s) for 1 rank(s)"),
            (layout(1, None, true, None), "total over all machines"),
            (layout(2, None, true, Some(0)), "total over all machines"),
            (layout(2, None, false, Some(1)), "needs --listen"),
        ] {
            let message = layout.err().unwrap().to_string();
            assert!(message.contains(says), "{message}");
        }
    }
}
