//! What the blocks of a forward pass share.

use warpline_kernels::Input::Plain;
use warpline_kernels::Output::Sums;
use warpline_kernels::{Addend, Backend, Result, Update};

/// The buffers that blocks ask for while they load. Those that ask for the same role and width share one.
#[derive(Default)]
pub(crate) struct Needs {
    buffers: Vec<(&'static str, usize)>,
    sums: Vec<(&'static str, usize)>,
    /// The width of each recurrent layer's state.
    pub states: Vec<usize>,
    /// The values in all their matrices.
    pub state_values: usize,
    /// Whether a block adds up others.
    pub side: bool,
}

fn place(needs: &mut Vec<(&'static str, usize)>, need: (&'static str, usize)) -> usize {
    let index = needs.iter().take_while(|&&known| known != need).count();
    needs.extend((index == needs.len()).then_some(need));
    index
}

impl Needs {
    /// Its place in [`Pass::buffers`].
    pub fn buffer(&mut self, role: &'static str, width: usize) -> usize {
        place(&mut self.buffers, (role, width))
    }

    /// Its place in [`Pass::sums`].
    pub fn sums(&mut self, role: &'static str, width: usize) -> usize {
        place(&mut self.sums, (role, width))
    }

    /// Its place in [`Pass::states`], which it shares with none.
    pub fn state(&mut self, width: usize, values: usize) -> usize {
        self.state_values += values;
        self.states.push(width);
        self.states.len() - 1
    }

    pub fn new_buffers<B: Backend>(&self, b: &mut B, tokens: usize) -> Result<Vec<B::Buffer>> {
        self.buffers.iter().map(|&(_, width)| b.new_buffer(tokens, width)).collect()
    }

    pub fn new_sums<B: Backend>(&self, b: &mut B, tokens: usize) -> Result<Vec<B::Sums>> {
        self.sums.iter().map(|&(_, width)| b.new_sums(tokens, width)).collect()
    }
}

pub(crate) struct Pass<'a, B: Backend> {
    pub b: &'a mut B,
    pub step: &'a B::Step,
    /// One for each cache group.
    pub caches: &'a mut [B::Kv],
    /// One for each recurrent layer, with a row for each slot.
    pub states: &'a mut [B::Sums],
    pub ropes: &'a [B::Rope],
    pub stream: &'a mut B::Stream,
    /// Where the terms of a sum of blocks are added up, and whether updates go there now.
    pub side: Option<&'a mut B::Stream>,
    pub in_sum: bool,
    /// This rank's share of an update of the stream.
    pub partial: &'a mut B::Sums,
    pub buffers: &'a mut [B::Buffer],
    pub sums: &'a mut [B::Sums],
    pub ranks: usize,
}

impl<B: Backend> Pass<'_, B> {
    /// Updates the stream by `matrix · buffer`, where each rank holds some columns of the matrix.
    pub fn add_across_ranks(&mut self, buffer: usize, matrix: &B::Matrix, update: Update<B>) -> Result<()> {
        let input = &self.buffers[buffer];
        if self.ranks == 1 {
            let stream = self.side.as_mut().filter(|_| self.in_sum).unwrap_or(&mut self.stream);
            return self.b.update_stream(Addend::Product(input, matrix), update, stream);
        }
        self.b.linear(Plain(input), matrix, Sums(self.partial))?;
        self.add_partial(update)
    }

    /// Updates the stream by the sum of the ranks' [`partial`](Self::partial)s.
    pub fn add_partial(&mut self, update: Update<B>) -> Result<()> {
        self.b.all_reduce(self.partial)?;
        let stream = self.side.as_mut().filter(|_| self.in_sum).unwrap_or(&mut self.stream);
        self.b.update_stream(Addend::Sums(self.partial), update, stream)
    }

    /// Has the stream, as it is, read through another norm.
    pub fn read_through(&mut self, norm: &B::Norm) -> Result<()> {
        self.b.update_stream(Addend::Nothing, Update::adding(None, 1.0, Some(norm)), self.stream)
    }
}
