//! The part of a footer that the files of a table mostly share: the schema, the writer's name and
//! its key-value metadata. It is parsed and kept once for all files that have the same bytes.

use std::collections::{HashSet, VecDeque};
use std::sync::{Arc, OnceLock, Weak};

use arrow::datatypes::{Schema, SchemaRef};
use arrow::ipc::convert::try_schema_from_ipc_buffer;
use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::Mutex;
use parquet::arrow::{ARROW_SCHEMA_META_KEY, parquet_to_arrow_schema};
use parquet::file::metadata::{FileMetaData, ParquetMetaData, ParquetMetaDataReader};
use parquet::schema::types::SchemaDescriptor;

use super::schema::{Decoded, with_stored_zones};
use crate::decode::check_schema;
use crate::error::guarded;

/// How many of the latest heads a new one is compared with.
const REMEMBERED: usize = 16;

#[derive(Debug)]
pub(crate) struct Head {
    /// It has no row groups.
    pub parquet: ParquetMetaData,
    /// What it was parsed from, if it was parsed here.
    bytes: Vec<u8>,
    schema: OnceLock<Result<SchemaRef, String>>,
    /// Planning a query and running it ask for the same, which takes time for each of the file's columns.
    pub(super) last_decoded: Mutex<Option<Decoded>>,
    /// The first leaf of each variant.
    variants: OnceLock<HashSet<usize>>,
    size: usize,
}

impl Head {
    /// Of a footer that arrow-rs has parsed.
    pub(super) fn new(file: FileMetaData) -> Self {
        let parquet = ParquetMetaData::new(file, Vec::new());
        Self {
            size: parquet.memory_size(),
            parquet,
            bytes: Vec::new(),
            schema: OnceLock::new(),
            variants: OnceLock::new(),
            last_decoded: Mutex::default(),
        }
    }

    /// `bytes` are a footer with no row groups. Also returns how much memory that has newly taken.
    pub(super) fn parse(bytes: Vec<u8>) -> Result<(Arc<Self>, usize), String> {
        static LATEST: Mutex<VecDeque<Weak<Head>>> = Mutex::new(VecDeque::new());
        // A forked child may find the lock held by a thread that it does not have.
        let latest = || LATEST.try_lock_for(std::time::Duration::from_micros(100));
        let is_same = |head: &Arc<Self>| head.bytes == bytes;
        if let Some(known) =
            latest().and_then(|all| all.iter().filter_map(Weak::upgrade).find(is_same))
        {
            return Ok((known, 0));
        }
        check_schema(&bytes).map_err(|fault| fault.to_string())?;
        let parquet = guarded(|| ParquetMetaDataReader::decode_metadata(&bytes))?;
        let size = parquet.memory_size() + bytes.len();
        let head = Arc::new(Self {
            parquet,
            bytes,
            schema: OnceLock::new(),
            variants: OnceLock::new(),
            last_decoded: Mutex::default(),
            size,
        });
        if let Some(mut latest) = latest() {
            latest.truncate(REMEMBERED - 1);
            latest.push_front(Arc::downgrade(&head));
        }
        Ok((head, size))
    }

    /// About how many bytes it holds.
    pub(super) fn memory_size(&self) -> usize {
        self.size
    }

    pub fn file(&self) -> &FileMetaData {
        self.parquet.file_metadata()
    }

    pub fn leaves(&self) -> &SchemaDescriptor {
        self.file().schema_descr()
    }

    pub(super) fn variants(&self) -> &HashSet<usize> {
        self.variants.get_or_init(|| crate::variant::first_leaves(self.leaves()))
    }

    /// The name and version of the program that wrote the file.
    pub fn writer(&self) -> &str {
        self.file().created_by().unwrap_or_default()
    }

    pub(super) fn schema(&self) -> Result<&SchemaRef, &String> {
        let convert = || {
            let schema = parquet_to_arrow_schema(self.leaves(), self.file().key_value_metadata())?;
            Ok::<_, parquet::errors::ParquetError>(with_stored_zones(schema, || {
                self.writers_schema()
            }))
        };
        self.schema.get_or_init(|| guarded(convert).map(Arc::new)).as_ref()
    }

    /// The Arrow schema that the writer was given, if it has stored it.
    fn writers_schema(&self) -> Option<Schema> {
        let entries = self.file().key_value_metadata()?;
        let entry = entries.iter().find(|entry| entry.key == ARROW_SCHEMA_META_KEY)?;
        try_schema_from_ipc_buffer(&BASE64_STANDARD.decode(entry.value.as_ref()?).ok()?).ok()
    }
}
