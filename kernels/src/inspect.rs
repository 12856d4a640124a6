//! Direct access to a backend's buffers, which only checks and timings need.

use crate::host::{Arithmetic, Rows};
use crate::{Backend, Host, Result};

/// Values are whole rows, one after the other, without padding.
pub trait Inspect: Backend {
    fn write_buffer(&mut self, buffer: &mut Self::Buffer, values: &[f32]) -> Result<()>;
    fn write_sums(&mut self, sums: &mut Self::Sums, values: &[f32]) -> Result<()>;
    fn read_buffer(&mut self, buffer: &Self::Buffer) -> Result<Vec<f32>>;
    fn read_sums(&mut self, sums: &Self::Sums) -> Result<Vec<f32>>;
    /// The stream before its norm.
    fn read_stream(&mut self, stream: &Self::Stream) -> Result<Vec<f32>>;
}

impl<A: Arithmetic> Inspect for Host<A> {
    fn write_buffer(&mut self, buffer: &mut Rows, values: &[f32]) -> Result<()> {
        buffer.values = values.to_vec();
        Ok(())
    }

    fn write_sums(&mut self, sums: &mut Rows, values: &[f32]) -> Result<()> {
        self.write_buffer(sums, values)
    }

    fn read_buffer(&mut self, buffer: &Rows) -> Result<Vec<f32>> {
        Ok(buffer.values.clone())
    }

    fn read_sums(&mut self, sums: &Rows) -> Result<Vec<f32>> {
        self.read_buffer(sums)
    }

    fn read_stream(&mut self, stream: &Self::Stream) -> Result<Vec<f32>> {
        self.read_buffer(&stream.x)
    }
}
