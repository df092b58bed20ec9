//! Rows that stay on the GPU.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::{CastExpr, Column};

use super::block_on;
use crate::decode::Slice;
use crate::decode::gpu::{ArrowDeviceArray, GpuDecoder, Gpus, device_type};
use crate::metadata::{Input, Tree};
use crate::scan::batches::InputReader;
use crate::scan::decoding::{Decoding, Purpose, Selection};
use crate::scan::planner::{DeviceRoom, PassPlan, PassSize, passes};
use crate::scan::slice::SliceScan;
use crate::scan::unit::ScanFile;
use crate::scan::{Opener, Query};
use crate::{Error, Result};

/// Rows in device memory.
#[derive(Debug)]
pub struct DeviceBatch {
    /// The columns. Strings, binary and every kind of list have 32-bit offsets here.
    pub schema: SchemaRef,
    /// A struct array of them, in the layout of the Arrow C Device interface.
    pub array: ArrowDeviceArray,
}

/// Passes of about `bytes` that fit a device with all their rows.
pub(super) fn pass_size(gpus: &Gpus, bytes: usize) -> PassSize {
    let room = DeviceRoom { bytes: gpus.pass_memory(), returned_share: 1.0 };
    PassSize { gathered_bytes: bytes, device: Some(room), ..PassSize::one_unit(bytes) }
}

fn uncovered(name: &str) -> Error {
    Error::InvalidArgument(format!("column {name} cannot stay on the GPU"))
}

fn list_element(data_type: &DataType) -> Option<&FieldRef> {
    match data_type {
        DataType::List(own) | DataType::LargeList(own) | DataType::FixedSizeList(own, _) => {
            Some(own)
        }
        _ => None,
    }
}

/// Whether a cast from one to the other changes nothing that the device has.
fn is_alike(stored: &DataType, wanted: &DataType) -> bool {
    use DataType::{Binary, BinaryView, LargeBinary};
    let is_binary = |own: &DataType| matches!(own, Binary | LargeBinary | BinaryView);
    match list_element(stored).zip(list_element(wanted)) {
        Some((stored, wanted)) => is_alike(stored.data_type(), wanted.data_type()),
        None if stored.is_string() => wanted.is_string(),
        None if is_binary(stored) => is_binary(wanted),
        None => stored == wanted,
    }
}

/// The type that an input has on the device, if it can be there.
fn type_on_device(input: &Input) -> Option<DataType> {
    let of_leaf = |tree: &Tree| match tree {
        Tree::Leaf(_, column, own) if column.data_type == *own => Some(device_type(column)),
        _ => None,
    };
    match input.tree.as_ref().filter(|_| input.way.is_empty())? {
        Tree::List(list, _, tree) => {
            let element = Field::clone(list_element(list)?).with_data_type(of_leaf(tree)?);
            Some(DataType::List(element.into()))
        }
        other => of_leaf(other),
    }
}

/// A query's columns as one file gives them on the device.
pub(super) struct DeviceColumns {
    schema: SchemaRef,
    /// Each column is one input, in no set order, and nothing on the device reorders them later.
    order: Vec<usize>,
}

impl DeviceColumns {
    /// It fails for a column that the file does not store as it is wanted.
    pub fn try_new(query: &Query, file: &ScanFile) -> Result<Self> {
        let projection = &file.plan.projection;
        let find = |field: &FieldRef, expr: &PhysicalExprRef| {
            let uncast = expr.downcast_ref::<CastExpr>().map_or(expr, CastExpr::expr);
            let position = uncast.downcast_ref::<Column>()?.index();
            let input = &projection.inputs[position];
            let data_type = type_on_device(input)?;
            is_alike(input.field.data_type(), field.data_type())
                .then(|| (Field::clone(field).with_data_type(data_type), position))
        };
        let (mut fields, mut order) = (Vec::new(), Vec::new());
        for (field, expr) in query.output.fields().iter().zip(&projection.exprs) {
            let (field, position) = find(field, expr).ok_or_else(|| uncovered(field.name()))?;
            fields.push(field);
            order.push(position);
        }
        Ok(Self { schema: Arc::new(Schema::new(fields)), order })
    }

    /// A batch for each of some filtered slices of the file.
    pub fn select(
        &self,
        query: &Query,
        slices: Vec<SliceScan>,
        decoder: &mut GpuDecoder,
    ) -> Result<Vec<DeviceBatch>> {
        let mut selected = Vec::new();
        for mut slice in slices {
            let (file, mask) = (Arc::clone(slice.file()), slice.mask.clone());
            let inputs = &file.plan.projection;
            let mut selection = Selection { slice: &mut slice, inputs, mask };
            let mut decoding = Decoding { query, decoder: &mut *decoder };
            let (own, readers) = block_on(decoding.gather(&mut selection, Purpose::Returning))?;
            if let Some(position) =
                readers.iter().position(|reader| !matches!(reader, InputReader::Tuned(..)))
            {
                return Err(uncovered(inputs.inputs[position].field.name()));
            }
            let chunks = self.order.iter().map(|&at| own.chunks[at].clone()).collect();
            selected.push(Slice { chunks, ..own });
        }
        let batch = |array| DeviceBatch { schema: Arc::clone(&self.schema), array };
        Ok(block_on(decoder.select_on_device(selected))?.into_iter().map(batch).collect())
    }
}

/// The batches of [`execute_on_device`](crate::HybridScanExec::execute_on_device). It ends at its
/// first error.
pub struct DeviceBatches {
    opener: Opener,
    gpus: Gpus,
    files: VecDeque<PartitionedFile>,
    /// Those that are left of the open file.
    passes: VecDeque<PassPlan>,
    ready: VecDeque<DeviceBatch>,
    /// The rows that the scan's limit still allows.
    room: usize,
}

impl DeviceBatches {
    pub(crate) fn try_new(
        opener: Opener,
        files: VecDeque<PartitionedFile>,
        limit: Option<usize>,
    ) -> Result<Self> {
        let gpus = block_on(Gpus::require(&opener.query.options.gpu()))?;
        let (passes, ready) = Default::default();
        Ok(Self { opener, gpus, files, passes, ready, room: limit.unwrap_or(usize::MAX) })
    }

    fn run(&mut self, pass: &PassPlan) -> Result<()> {
        let query = &*self.opener.query;
        let columns = DeviceColumns::try_new(query, pass.units[0].file())?;
        let mut decoder =
            block_on(self.gpus.admit_unless_held(pass.demand(), &query.metrics.decode))?;
        let mut slices = block_on(Decoding { query, decoder: &mut decoder }.start(&pass.units))?;
        for slice in &mut slices {
            slice.mask.split_off(self.room);
            self.room -= slice.mask.count();
        }
        slices.retain(|slice| slice.mask.any());
        if !slices.is_empty() {
            self.ready = columns.select(query, slices, &mut decoder)?.into();
        }
        Ok(())
    }

    fn next_batch(&mut self) -> Result<Option<DeviceBatch>> {
        while self.ready.is_empty() && self.room > 0 {
            if let Some(pass) = self.passes.pop_front() {
                self.run(&pass)?;
            } else if let Some(file) = self.files.pop_front() {
                let size = pass_size(&self.gpus, self.opener.query.options.gpu_pass_bytes);
                self.passes = passes(block_on(self.opener.open(file))?, &size).into();
            } else {
                break;
            }
        }
        Ok(self.ready.pop_front())
    }
}

impl Iterator for DeviceBatches {
    type Item = Result<DeviceBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_batch().inspect_err(|_| self.room = 0).transpose()
    }
}
