//! Launches `kernels/calculate.cu`.

use super::interpreter::Calculations;
use super::mask::{self, Masks, Packed, bits_len};
use super::module;
use crate::Result;
use crate::decode::gpu::memory::{Arena, Lifetime};
use crate::decode::gpu::pages::LoadedPages;
use crate::decode::gpu::queue::{Landing, Queue};
use crate::decode::{Calculation, RowMask};

const KERNEL: &str = "calculate_rows";
module!("calculate": KERNEL);

/// Masks on their way to the host, with word of whether they mean anything.
pub struct Calculated {
    packed: Vec<Packed>,
    gave_up: Landing,
}

impl Calculated {
    /// The masks, once the call has finished, unless a row gave up.
    pub fn collect(self, queue: &mut Queue, masks: &mut Masks) -> Option<Vec<RowMask>> {
        let gave_up = queue.landed(self.gave_up).as_ref() != [0; 4];
        (!gave_up).then(|| masks.collect(queue, self.packed))
    }
}

/// Queues all of a call that filters by calculations. Returns `None` if they are too large.
pub fn launch(
    queue: &mut Queue,
    pages: &mut LoadedPages,
    masks: &Masks,
    work: &[Calculation],
) -> Result<Option<Calculated>> {
    let Some(mut calculations) = Calculations::try_new(work, 1)? else { return Ok(None) };
    let bytes = work.iter().map(|own| Arena::footprint(bits_len(own.slice.mask.len()))).sum();
    let Some(mut jobs) = calculations.describe(queue, pages, masks, bytes)? else {
        return Ok(None);
    };
    let gave_up = queue.put(&[0u32])?;
    for job in &mut jobs {
        job.output = queue.take(bits_len(job.rows as usize), Lifetime::Pass)?;
        job.gave_up = gave_up;
    }
    calculations.run(queue, KERNEL, &jobs)?;
    let passed: Vec<_> = jobs.iter().map(|job| (job.output, job.rows as usize)).collect();
    Ok(Some(Calculated { packed: mask::pack(queue, &passed)?, gave_up: queue.fetch(gave_up, 4)? }))
}
