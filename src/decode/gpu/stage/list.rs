//! Launches `kernels/list.cu`.

use super::gather::{self, Output, Outputs};
use super::module;
use crate::Result;
use crate::decode::gpu::queue::Queue;

const PAGES: &str = "list_pages";
const LENGTHS: &str = "list_lengths";
const ELEMENTS: &str = "list_elements";
module!("list": PAGES, LENGTHS, ELEMENTS);

/// Finds the length of each selected list, and the positions of its elements.
pub fn launch(queue: &mut Queue, lists: Vec<Output>) -> Result<()> {
    let lists = Outputs::put(queue, lists)?;
    lists.run_each(queue, PAGES)?;
    lists.run_tiles(queue, LENGTHS)?;
    gather::sum(queue, &lists)?;
    lists.run_tiles(queue, ELEMENTS)
}
