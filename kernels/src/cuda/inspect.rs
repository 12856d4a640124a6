//! Putting values into the device's buffers and reading them back, for checks and timings.

use bytemuck::Pod;
use half::bf16;

use super::Cuda;
use super::buffers::{Rows, Stream};
use crate::Result;
use crate::inspect::Inspect;

impl Cuda {
    fn write_rows<T: Pod>(&mut self, rows: &mut Rows<T>, values: &[f32], narrow: impl Fn(f32) -> T) -> Result<()> {
        let view = rows.rewrite(values.len() / rows.width);
        let mut padded = vec![T::zeroed(); view.count * view.stride];
        for (to, from) in padded.chunks_mut(view.stride).zip(values.chunks(rows.width)) {
            to.iter_mut().zip(from).for_each(|(to, &from)| *to = narrow(from));
        }
        self.launcher.break_overlap();
        self.launcher.queue.write(&rows.memory, &padded)
    }

    fn read_rows<T: Pod + Into<f32>>(&mut self, rows: &Rows<T>) -> Result<Vec<f32>> {
        self.launcher.break_overlap();
        let padded: Vec<T> = self.launcher.queue.read(&rows.memory, rows.count * rows.stride())?;
        Ok(padded.chunks(rows.stride()).flat_map(|row| row[..rows.width].iter().map(|&value| value.into())).collect())
    }
}

impl Inspect for Cuda {
    fn write_buffer(&mut self, buffer: &mut Rows<bf16>, values: &[f32]) -> Result<()> {
        self.write_rows(buffer, values, bf16::from_f32)
    }

    fn write_sums(&mut self, sums: &mut Rows<f32>, values: &[f32]) -> Result<()> {
        self.write_rows(sums, values, |value| value)
    }

    fn read_buffer(&mut self, buffer: &Rows<bf16>) -> Result<Vec<f32>> {
        self.read_rows(buffer)
    }

    fn read_sums(&mut self, sums: &Rows<f32>) -> Result<Vec<f32>> {
        self.read_rows(sums)
    }

    fn read_stream(&mut self, stream: &Stream) -> Result<Vec<f32>> {
        self.read_rows(&stream.x)
    }
}
