//! Two sessions with the same tables: as Parquet files under random settings, and in memory.

use std::fmt::{self, Write};
use std::fs;
use std::sync::Arc;

use arrow::array::{Array, RecordBatch};
use arrow::compute::{cast, partition};
use arrow::datatypes::DataType;
use arrow::util::display::array_value_to_string;
use datafusion::catalog::MemTable;
use datafusion::execution::memory_pool::{
    MemoryLimit, MemoryPool, MemoryReservation, UnboundedMemoryPool,
};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::{ParquetReadOptions, SessionContext};
use datafusion_hybrid_scan::Device;
use fastrand::Rng;
use object_store::memory::InMemory;
use object_store::{ObjectStoreExt, path::Path};
use parquet::file::metadata::SortingColumn;

use super::data::pick;
use super::{files, recut};
use crate::common;

/// Where and how a table's columns are stored.
#[derive(Clone, Copy)]
pub enum Layout {
    /// All in the files.
    Flat,
    /// All in the files, whose pages end in the middle of rows.
    Recut,
    /// The last two in the names of folders.
    Hive,
}

pub struct Sessions {
    pub scan: SessionContext,
    pub oracle: SessionContext,
    /// The settings, the schemas and how the files were written.
    pub description: String,
    folder: tempfile::TempDir,
    store: Arc<InMemory>,
}

impl Sessions {
    /// Sessions with no tables yet, whose settings suit one of so many `rows`.
    pub async fn new(rng: &mut Rng, device: Device, rows: usize) -> Self {
        let mut description = settings(rng, rows);
        let claimed = pick(rng, &[usize::MAX, usize::MAX, 100_000, 2 << 20]);
        let pool = Arc::new(ClaimedLimit(UnboundedMemoryPool::default(), claimed));
        let runtime = RuntimeEnvBuilder::new().with_memory_pool(pool).build_arc().unwrap();
        let scan = common::session_with(device, common::config(), runtime);
        common::run(&scan, &description).await;
        write!(description, "\na memory limit of {claimed}").unwrap();
        let (folder, store) = (tempfile::tempdir().unwrap(), Arc::new(InMemory::new()));
        scan.register_object_store(&"memory://files".parse().unwrap(), store.clone());
        let oracle = SessionContext::new_with_config(common::config().with_target_partitions(1));
        Self { scan, oracle, description, folder, store }
    }

    /// Gives both sessions a table. Its files declare the order `keys`.
    pub async fn add(
        &mut self,
        rng: &mut Rng,
        name: &str,
        batch: &RecordBatch,
        keys: &[SortingColumn],
        layout: Layout,
    ) {
        write!(self.description, "\ntable {name}").unwrap();
        let fields = batch.schema().fields().to_vec();
        for field in &fields {
            let null = if field.is_nullable() { "" } else { " NOT NULL" };
            write!(self.description, "\n{} {}{null}", field.name(), field.data_type()).unwrap();
        }
        let stored = match layout {
            Layout::Flat | Layout::Recut => fields.len(),
            Layout::Hive => fields.len() - 2,
        };

        let (rows, is_local) = (batch.num_rows(), rng.bool());
        let mut cuts = Vec::from_iter((0..pick(rng, &[0, 0, 1, 3])).map(|_| rng.usize(..=rows)));
        cuts.extend([0, rows]);
        if stored < fields.len() {
            // The first run starts at a cut that is there already, which makes an empty file.
            let runs = partition(&batch.columns()[stored..]).unwrap().ranges();
            cuts.extend(runs.iter().map(|run| run.start));
        }
        cuts.sort_unstable();
        for (index, cut) in cuts.windows(2).enumerate() {
            let slice = batch.slice(cut[0], cut[1] - cut[0]);
            let contents = slice.project(&Vec::from_iter(0..stored)).unwrap();
            let (mut file, mut how) = files::write(rng, &contents, keys);
            if matches!(layout, Layout::Recut) {
                file = recut::file(rng, file);
                how = format!("{} rows, in pages that end anywhere", contents.num_rows());
            }
            let path = format!("{name}/{}{index}.parquet", folders(&slice, stored));
            write!(self.description, "\n{path} (local: {is_local}): {how}").unwrap();
            if is_local {
                let path = self.folder.path().join(path);
                fs::create_dir_all(path.parent().unwrap()).unwrap();
                fs::write(path, file).unwrap();
            } else {
                self.store.put(&Path::from(path), file.into()).await.unwrap();
            }
        }
        let root = if is_local { self.folder.path().to_str().unwrap() } else { "memory://files" };
        let in_folders: Vec<(String, DataType)> = fields[stored..]
            .iter()
            .map(|field| (field.name().clone(), field.data_type().clone()))
            .collect();
        let options = ParquetReadOptions::default().table_partition_cols(in_folders);
        self.scan.register_parquet(name, format!("{root}/{name}/"), options).await.unwrap();

        // The table may have view types where the data has not.
        let schema = self.scan.table_provider(name).await.unwrap().schema();
        let columns = batch.columns().iter().zip(schema.fields());
        let columns = columns.map(|(column, field)| cast(column, field.data_type()).unwrap());
        let copy = RecordBatch::try_new(schema.clone(), columns.collect()).unwrap();
        let memory = MemTable::try_new(schema, vec![vec![copy]]).unwrap();
        self.oracle.register_table(name, Arc::new(memory)).unwrap();
    }
}

/// The Hive folders for a file's columns from `first` on. An empty file gets values that no row
/// has, and which must not become a group.
fn folders(batch: &RecordBatch, first: usize) -> String {
    let mut path = String::new();
    for (field, column) in batch.schema().fields().iter().zip(batch.columns()).skip(first) {
        let value = if column.is_empty() {
            "9".to_owned()
        } else if column.is_null(0) {
            "__HIVE_DEFAULT_PARTITION__".to_owned()
        } else {
            array_value_to_string(column, 0).unwrap()
        };
        write!(path, "{}={value}/", field.name()).unwrap();
    }
    path
}

fn settings(rng: &mut Rng, rows: usize) -> String {
    let batch_size = pick(rng, &[1, 13, 100, 1024, 8192, 8192]).max(rows / 40);
    let pass_bytes = pick(rng, &[1, 2000, 30_000, 32 << 20]).max(rows * 2);
    let mut statements = format!(
        "SET datafusion.execution.target_partitions = {};
         SET datafusion.execution.batch_size = {batch_size};
         SET datafusion.execution.parquet.schema_force_view_types = {};
         SET datafusion.optimizer.repartition_file_min_size = {};
         SET hybrid_scan.pass_bytes = {pass_bytes};
         SET hybrid_scan.gpu_pass_bytes = {};
         SET hybrid_scan.gpu_streams = {};
         SET hybrid_scan.gpu_cache_bytes = {};
         SET hybrid_scan.gpu_eager_percent = {};
         SET hybrid_scan.gpu_copy_bytes = {};
         SET datafusion.runtime.metadata_cache_limit = '{}';
         SET hybrid_scan.gpu_min_bytes = 0;",
        pick(rng, &[1, 1, 2, 4]),
        rng.u8(..3) > 0,
        pick(rng, &[1, 10 << 20]),
        pick(rng, &[pass_bytes, 128 << 20]),
        pick(rng, &[1, 2, 16]),
        pick(rng, &[0, 0, 30_000, 1 << 20]),
        pick(rng, &[0, 90, 101]),
        pick(rng, &[1000, 4 << 20]),
        pick(rng, &["0K", "20K", "50M"]),
    );
    // These mostly keep their defaults, since the planner defers to a setting that a user has made.
    let seldom: [(&str, &[&str]); 10] = [
        ("hybrid_scan.join_filters", &["false"]),
        ("hybrid_scan.early_aggregates", &["false"]),
        ("hybrid_scan.distinct_counts", &["false"]),
        ("hybrid_scan.shared_aggregates", &["false"]),
        ("hybrid_scan.piecewise_aggregates", &["false"]),
        ("hybrid_scan.join_sides", &["false"]),
        ("hybrid_scan.partial_aggregates", &["false"]),
        ("datafusion.optimizer.enable_dynamic_filter_pushdown", &["false"]),
        ("datafusion.optimizer.preserve_file_partitions", &["1"]),
        ("datafusion.execution.skip_partial_aggregation_probe_rows_threshold", &["1", "100"]),
    ];
    for (name, values) in seldom {
        if rng.u8(..8) == 0 {
            write!(statements, "\nSET {name} = {};", pick(rng, values)).unwrap();
        }
    }
    // A build side above these is partitioned, and one below is collected whole.
    if let Some(rows) = pick(rng, &[None, None, Some(0), Some(0), Some(30), Some(1 << 20)]) {
        let name = "datafusion.optimizer.hash_join_single_partition_threshold";
        write!(statements, "\nSET {name} = {}; SET {name}_rows = {rows};", rows * 16).unwrap();
    }
    statements
}

/// A pool that has the scan cut its passes to a limit, but never fails a sort or a join.
#[derive(Debug)]
struct ClaimedLimit(UnboundedMemoryPool, usize);

impl fmt::Display for ClaimedLimit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl MemoryPool for ClaimedLimit {
    fn name(&self) -> &str {
        "claimed limit"
    }

    fn grow(&self, reservation: &MemoryReservation, bytes: usize) {
        self.0.grow(reservation, bytes)
    }

    fn shrink(&self, reservation: &MemoryReservation, bytes: usize) {
        self.0.shrink(reservation, bytes)
    }

    fn try_grow(
        &self,
        reservation: &MemoryReservation,
        bytes: usize,
    ) -> datafusion::common::Result<()> {
        self.0.try_grow(reservation, bytes)
    }

    fn reserved(&self) -> usize {
        self.0.reserved()
    }

    fn memory_limit(&self) -> MemoryLimit {
        if self.1 == usize::MAX { MemoryLimit::Infinite } else { MemoryLimit::Finite(self.1) }
    }
}
