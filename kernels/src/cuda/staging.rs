//! The way from host memory to the device, kept only while weights load.

use std::ops::Range;

use super::driver::{Address, Allocation, Event, Pinned, Queue};
use crate::parallel::cores;
use crate::quantize::SCALE_BLOCK;
use crate::{Pool, Result};

/// Weights pass through two pinned slabs of this size: one is filled while the other is copied.
const SLAB_BYTES: usize = 32 << 20;
/// One thread copies from the page cache, or unpacks blocks, at a fraction of the bus's speed.
const MOST_COPY_THREADS: usize = 16;
const TASK_BYTES: usize = 512 << 10;
const ALIGNMENT: usize = 16;

/// Rows on their way to the device.
pub struct Rows<'a> {
    pub count: usize,
    pub bytes_each: usize,
    /// Writes the row of this number.
    pub fill: Box<Fill<'a>>,
}

type Fill<'a> = dyn Fn(usize, &mut [u8]) + Sync + 'a;

/// Some rows of one of the lists that are sent, and where they lie in their slab.
pub struct Piece {
    pub list: usize,
    pub rows: Range<usize>,
    pub offset: usize,
}

/// Cuts the lists into pieces, and gathers those into slabs. Small lists, such as experts, share one.
pub fn slabs(lists: &[&Rows]) -> Vec<Vec<Piece>> {
    let (mut slabs, mut used) = (Vec::<Vec<Piece>>::new(), SLAB_BYTES);
    for (list, Rows { count, bytes_each, .. }) in lists.iter().enumerate() {
        // Whole blocks of rows, if any fit, since a block may share a scale.
        let fitting = SLAB_BYTES / bytes_each;
        let most = (fitting / SCALE_BLOCK * SCALE_BLOCK).max(fitting.min(SCALE_BLOCK));
        for rows in (0..*count).step_by(most).map(|first| first..(first + most).min(*count)) {
            let bytes = (rows.len() * bytes_each).next_multiple_of(ALIGNMENT);
            if used + bytes > SLAB_BYTES {
                slabs.push(Vec::new());
                used = 0;
            }
            slabs.last_mut().expect("a slab was begun").push(Piece { list, rows, offset: used });
            used += bytes;
        }
    }
    slabs
}

pub struct Staging {
    slabs: [(Pinned, Event); 2],
    device: Allocation,
    pool: Pool,
}

impl Staging {
    pub fn new(queue: &Queue) -> Result<Self> {
        let slab = || Ok((Pinned::new(SLAB_BYTES)?, Event::new(false)?));
        let pool = Pool::new(cores().min(MOST_COPY_THREADS));
        Ok(Self { slabs: [slab()?, slab()?], device: queue.allocate(SLAB_BYTES)?, pool })
    }

    /// Queues the upload of one slab, and returns where it will lie until the next.
    pub fn send(&mut self, queue: &Queue, lists: &[&Rows], pieces: &[Piece]) -> Result<Address> {
        self.slabs.swap(0, 1);
        let (slab, copied) = &mut self.slabs[0];
        copied.wait()?;
        let (mut rest, mut tasks) = (&mut slab.values::<u8>()[..SLAB_BYTES], Vec::new());
        for Piece { list, rows, .. } in pieces {
            let (list, bytes) = (lists[*list], rows.len() * lists[*list].bytes_each);
            let own =
                &mut rest.split_off_mut(..bytes.next_multiple_of(ALIGNMENT)).expect("pieces fit their slab")[..bytes];
            let task_rows = TASK_BYTES.div_ceil(list.bytes_each);
            let shares = rows.clone().step_by(task_rows).zip(own.chunks_mut(task_rows * list.bytes_each));
            tasks.extend(shares.map(|(first, share)| (list, first, share)));
        }
        let used = SLAB_BYTES - rest.len();
        self.pool.for_each(tasks.into_iter(), |(list, first, share)| {
            (first..).zip(share.chunks_mut(list.bytes_each)).for_each(|(row, to)| (list.fill)(row, to))
        });
        queue.write_pinned(&self.device, slab, used)?;
        copied.record(queue)?;
        Ok(self.device.address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_lists_share_a_slab_and_large_ones_are_cut_between_blocks() {
        let list = |count, bytes_each| Rows { count, bytes_each, fill: Box::new(|_, _| {}) };
        let lists = [list(3, 7), list(512, 2048), list(5000, 10_000)];
        let slabs = slabs(&lists.each_ref());
        let places = |slab: &Vec<Piece>| slab.iter().map(|piece| (piece.rows.clone(), piece.offset)).collect();
        let places: Vec<Vec<_>> = slabs.iter().map(places).collect();
        assert_eq!(places, [vec![(0..3, 0), (0..512, 32)], vec![(0..3328, 0)], vec![(3328..5000, 0)]]);
    }
}
