//! A file's footer.

use std::collections::HashMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use arrow::datatypes::{DataType, SchemaRef};
use bytes::Bytes;
use datafusion::common::ColumnStatistics;
use datafusion::common::config::TableParquetOptions;
use datafusion::execution::runtime_env::RuntimeEnv;
use object_store::path::Path;
use parking_lot::Mutex;
use parquet::DecodeResult;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::arrow::async_reader::AsyncFileReader;
#[cfg(feature = "encryption")]
use parquet::encryption::decrypt::FileDecryptionProperties;
use parquet::file::metadata::{
    ColumnChunkMetaData, FileMetaData, FooterTail, PageIndexPolicy, ParquetMetaData,
    ParquetMetaDataBuilder, ParquetMetaDataOptions, ParquetMetaDataPushDecoder,
    ParquetStatisticsPolicy, RowGroupMetaData, SortingColumn,
};

use super::chunk_entry::{ChunkEntry, End};
use super::head::Head;
use super::index::Indexes;
use super::thrift_footer::{self, GroupEntry, RowGroups};
use crate::decode::thrift::DAMAGED;
use crate::decode::{Codec, Compression, Fault, FileId, Origin};
use crate::error::guarded;
use crate::io::{Source, Stamp};
use crate::{Error, Result};

/// The longest footer that is read.
const MAX_FOOTER: u64 = 512 << 20;
/// How much of a local file's end is read for the footer at first.
const LOCAL_TAIL: u64 = 16 << 10;
/// A row group's entry, its first row and its place among the indexes.
const BYTES_A_ROW_GROUP: usize = size_of::<GroupEntry>() + 32;

/// How to read a footer.
#[derive(Clone, Debug, Default)]
pub(crate) struct FooterOptions {
    /// How much of a remote file's end to ask for at first.
    pub size_hint: Option<usize>,
    #[cfg(feature = "encryption")]
    pub keys: Option<Arc<FileDecryptionProperties>>,
}

impl FooterOptions {
    /// For the file at `path` in a table with these `options`.
    #[cfg_attr(not(feature = "encryption"), expect(unused_variables))]
    pub async fn of(
        options: &TableParquetOptions,
        runtime: &RuntimeEnv,
        path: &Path,
    ) -> Result<Self> {
        Ok(Self {
            size_hint: options.global.metadata_size_hint,
            #[cfg(feature = "encryption")]
            keys: match (&options.crypto.file_decryption, &options.crypto.factory_id) {
                (Some(keys), _) => Some(Arc::new(keys.clone().try_into()?)),
                (None, Some(id)) => {
                    let (factory, options) =
                        (runtime.parquet_encryption_factory(id)?, &options.crypto.factory_options);
                    factory.get_file_decryption_properties(options, path).await?
                }
                (None, None) => None,
            },
        })
    }

    pub fn has_keys(&self) -> bool {
        #[cfg(feature = "encryption")]
        return self.keys.is_some();
        #[cfg(not(feature = "encryption"))]
        false
    }
}

/// A Parquet file's parsed footer, and as much of its page index as has been needed.
///
/// Any number of readers can share one through an [`Arc`].
#[derive(Debug)]
pub struct FileMetadata {
    pub(super) name: String,
    pub(crate) head: Arc<Head>,
    body: RowGroups,
    /// Each row group's first row, then the file's row count.
    first_rows: Vec<u64>,
    /// Made when it is first asked for, unless arrow-rs has parsed the footer.
    parquet: OnceLock<Arc<ParquetMetaData>>,
    pub(super) indexes: Arc<Indexes>,
    /// What the optimizer has been told of a leaf, by the types that it has in the file and the table.
    /// Only a file with many row groups keeps these, so they are small beside its footer.
    pub(crate) summaries: Mutex<HashMap<(usize, DataType, DataType), ColumnStatistics>>,
    /// A head that files share counts only for the first of them.
    footer_size: usize,
    /// Tells it from every other footer that this process has parsed.
    pub(crate) serial: u64,
    /// If it was read from a local file: the path, and the file's stamp at that time.
    pub(crate) local_file: Option<(PathBuf, Stamp)>,
}

impl FileMetadata {
    /// Takes metadata that arrow-rs has parsed, with its page index if it has one.
    /// `name` is what errors call the file.
    ///
    /// ```
    /// # use datafusion_hybrid_scan::{FileMetadata, parquet};
    /// # let file = datafusion_hybrid_scan::internals::doc_file();
    /// let parsed = parquet::file::metadata::ParquetMetaDataReader::new().parse_and_finish(&file)?;
    /// let metadata = FileMetadata::try_new("example.parquet", parsed)?;
    /// assert_eq!(metadata.num_rows(), 1000);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn try_new(name: impl Into<String>, parquet: ParquetMetaData) -> Result<Self> {
        let mut body = RowGroups::default();
        for group in parquet.row_groups() {
            let chunks = group.columns().iter();
            body.chunks.extend(chunks.map(|chunk| ChunkEntry::from_arrow(chunk, &mut body.bounds)));
            body.groups.push(GroupEntry {
                rows: group.num_rows(),
                chunks: group.num_columns(),
                plain_bytes: group.total_byte_size(),
                sorting: group.sorting_columns().cloned(),
            });
        }
        let head = Arc::new(Head::new(parquet.file_metadata().clone()));
        let size = head.memory_size() + parquet.memory_size();
        let metadata = Self::assemble(name.into(), head, body, size)?;
        let mut builder = parquet.into_builder();
        if let Some(given) = builder.take_page_index() {
            metadata.adopt_page_index(&*given);
        }
        // Only arrow-rs's own builder carries the keys of an encrypted file along.
        let parquet = match metadata.head.file().num_rows() == metadata.num_rows() as i64 {
            true => {
                Arc::new(builder.set_page_index(Some(Arc::clone(&metadata.indexes) as _)).build())
            }
            false => metadata.with_row_groups(builder.take_row_groups()),
        };
        metadata.parquet.get_or_init(|| parquet);
        Ok(metadata)
    }

    /// `other_size` is the memory that it answers for beyond `body`.
    fn assemble(
        name: String,
        head: Arc<Head>,
        mut body: RowGroups,
        other_size: usize,
    ) -> Result<Self> {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let (leaves, mut first_rows) = (head.leaves().columns(), vec![0]);
        for (index, &GroupEntry { rows, chunks, .. }) in body.groups.iter().enumerate() {
            if !(0..=i32::MAX.into()).contains(&rows) || chunks != leaves.len() {
                let cause = format!("row group {index} claims {rows} rows of {chunks} columns");
                return Err(Error::file(&name, cause));
            }
            first_rows.push(first_rows[index] + rows as u64);
        }
        let types = Vec::from_iter(leaves.iter().map(|leaf| leaf.physical_type()));
        for (chunk, physical) in body.chunks.iter_mut().zip(types.iter().cycle()) {
            chunk.physical = *physical;
        }
        let own_size =
            size_of::<Self>() + name.len() + size_of_val(&*body.chunks) + body.bounds.len();
        Ok(Self {
            indexes: Arc::new(Indexes::new(body.groups.len(), leaves.len())),
            footer_size: other_size + own_size + body.groups.len() * BYTES_A_ROW_GROUP,
            name,
            head,
            body,
            first_rows,
            parquet: OnceLock::new(),
            summaries: Mutex::default(),
            serial: SERIALS.fetch_add(1, Relaxed),
            local_file: None,
        })
    }

    /// The length of the footer, its last 8 bytes included, from those 8 bytes or any longer end
    /// of the file.
    pub fn footer_len(name: &str, tail: &[u8]) -> Result<u64> {
        let last = tail.last_chunk().ok_or_else(|| Error::file(name, NOT_PARQUET))?;
        let footer = FooterTail::try_new(last).map_err(|_| Error::file(name, NOT_PARQUET))?;
        match footer.metadata_length() as u64 + 8 {
            len if len > MAX_FOOTER => Err(Error::file(name, "footer claims more than 512 MiB")),
            len => Ok(len),
        }
    }

    /// Parses the footer from the end of a file: at least [`footer_len`](Self::footer_len) bytes.
    ///
    /// ```
    /// # use datafusion_hybrid_scan::FileMetadata;
    /// # let file = datafusion_hybrid_scan::internals::doc_file();
    /// let len = FileMetadata::footer_len("example.parquet", &file[file.len() - 8..])?;
    /// let footer = file.slice(file.len() - len as usize..);
    /// let metadata = FileMetadata::from_footer("example.parquet", footer)?;
    /// assert_eq!(metadata.num_row_groups(), 4);
    /// # Ok::<(), datafusion_hybrid_scan::Error>(())
    /// ```
    pub fn from_footer(name: &str, tail: Bytes) -> Result<Self> {
        Self::parse(name, tail, &FooterOptions::default())
    }

    fn parse(name: &str, tail: Bytes, options: &FooterOptions) -> Result<Self> {
        let (expected, actual) = (Self::footer_len(name, &tail)?, tail.len() as u64);
        if actual < expected {
            let what = "the footer";
            return Err(Error::Length { what, expected, actual });
        }
        if tail.ends_with(b"PAR1") {
            let unreadable =
                |cause: &str| Error::file(name, format!("cannot read the footer: {cause}"));
            let footer = &tail[(actual - expected) as usize..tail.len() - 8];
            let split = thrift_footer::split(footer).map_err(|fault| match fault {
                Fault::TRUNCATED | DAMAGED => unreadable("it is damaged"),
                Fault(cause) => unreadable(cause),
            })?;
            // This also refuses a schema that arrow-rs could not safely be given.
            let (head, size) = Head::parse(split.head).map_err(|cause| unreadable(&cause))?;
            if !split.needs_arrow && !options.has_keys() {
                return Self::assemble(name.to_owned(), head, split.body, size);
            }
        }
        let decoded = guarded(|| {
            let decoder = ParquetMetaDataPushDecoder::try_new(actual)?;
            #[cfg(feature = "encryption")]
            let decoder = decoder.with_file_decryption_properties(options.keys.clone());
            let options = ParquetMetaDataOptions::new()
                .with_size_stats_policy(ParquetStatisticsPolicy::SkipAll);
            let mut decoder = (decoder.with_page_index_policy(PageIndexPolicy::Skip))
                .with_metadata_options(Some(Arc::new(options)));
            decoder.push_range(0..actual, tail)?;
            decoder.try_decode()
        });
        match decoded {
            Ok(DecodeResult::Data(parquet)) => Self::try_new(name, parquet),
            Ok(_) => Err(Error::file(name, "footer is incomplete")),
            Err(cause) => Err(Error::file(name, format!("cannot read the footer: {cause}"))),
        }
    }

    /// The footer that a caller's own reader has.
    pub(crate) async fn from_reader(
        name: &str,
        mut reader: Box<dyn AsyncFileReader + Send>,
        _options: &FooterOptions,
    ) -> Result<Self> {
        let options = ArrowReaderOptions::new();
        #[cfg(feature = "encryption")]
        let options = _options.keys.iter().fold(options, |options, keys| {
            options.with_file_decryption_properties(Arc::clone(keys))
        });
        let parquet = reader.get_metadata(Some(&options)).await;
        Self::try_new(
            name,
            Arc::unwrap_or_clone(parquet.map_err(|error| Error::file(name, error))?),
        )
    }

    /// Reads the footer, with one request unless it is unusually long.
    pub(crate) async fn load(source: &Source, options: &FooterOptions) -> Result<Self> {
        let (name, size) = (&source.id.name, source.size);
        let hint = options.size_hint.map_or(0, |hint| hint as u64);
        let hint = if source.is_local() { LOCAL_TAIL } else { hint.max(8) };
        let mut tail = source.read_one(size.saturating_sub(hint)..size).await?;
        let len = Self::footer_len(name, &tail)?;
        if len + 4 > size {
            return Err(Error::file(name, "footer claims to be longer than the file"));
        }
        if len > tail.len() as u64 {
            tail = source.read_one(size - len..size).await?;
        }
        let mut metadata = Self::parse(name, tail.clone(), options)?;
        metadata.local_file = source.local_file().map(|(path, stamp)| (path.to_owned(), stamp));
        if !source.is_local() {
            metadata.keep_page_index_bytes(size - tail.len() as u64, &tail);
        }
        Ok(metadata)
    }

    /// Whether both describe the same bytes in the same way.
    pub(crate) fn has_same_footer(&self, other: &Self) -> bool {
        let contents = |own: &Self| with_row_count(own.head.file(), own.num_rows());
        self.body == other.body && contents(self) == contents(other)
    }

    /// What errors call the file.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The footer as arrow-rs has it. One that was parsed here has no size or geospatial statistics,
    /// and none of the offsets that the format has deprecated.
    pub fn parquet(&self) -> &Arc<ParquetMetaData> {
        self.parquet.get_or_init(|| {
            let leaves = self.head.file().schema_descr_ptr();
            let group = |(index, group): (usize, &GroupEntry)| {
                let chunks = (0..group.chunks).map(|leaf| self.arrow_chunk(index, leaf));
                RowGroupMetaData::builder(Arc::clone(&leaves))
                    .set_column_metadata(chunks.collect())
                    .set_num_rows(group.rows)
                    .set_total_byte_size(group.plain_bytes)
                    .set_sorting_columns(group.sorting.clone())
                    .set_ordinal(index as i32)
                    .build()
                    .expect("it has a chunk for each leaf")
            };
            self.with_row_groups(self.body.groups.iter().enumerate().map(group).collect())
        })
    }

    fn with_row_groups(&self, groups: Vec<RowGroupMetaData>) -> Arc<ParquetMetaData> {
        let file = ParquetMetaDataBuilder::new(with_row_count(self.head.file(), self.num_rows()));
        let indexes = Some(Arc::clone(&self.indexes) as _);
        Arc::new(file.set_row_groups(groups).set_page_index(indexes).build())
    }

    pub(super) fn arrow_chunk(&self, row_group: usize, leaf: usize) -> ColumnChunkMetaData {
        self.chunk(row_group, leaf).to_arrow(self.head.leaves().column(leaf), &self.body.bounds)
    }

    /// The file's rows.
    pub fn num_rows(&self) -> u64 {
        self.first_rows[self.num_row_groups()]
    }

    /// The file's row groups.
    pub fn num_row_groups(&self) -> usize {
        self.first_rows.len() - 1
    }

    /// The Arrow schema that the writer declared, or else the one that the Parquet schema implies.
    pub fn schema(&self) -> Result<&SchemaRef> {
        let unreadable =
            |cause| Error::file(&self.name, format!("cannot read the schema: {cause}"));
        self.head.schema().map_err(unreadable)
    }

    /// A schema that a caller has declared for the file, if its columns can be read as that.
    pub(crate) fn check_schema(&self, declared: &SchemaRef) -> Result<SchemaRef> {
        let options = ArrowReaderOptions::new().with_schema(Arc::clone(declared));
        guarded(|| ArrowReaderMetadata::try_new(Arc::clone(self.parquet()), options))
            .map(|checked| Arc::clone(checked.schema()))
            .map_err(|cause| Error::file(&self.name, cause))
    }

    /// About how many bytes this holds.
    pub fn memory_size(&self) -> usize {
        self.footer_size + self.indexes.memory_size()
    }

    /// The positions in the file of a row group's rows.
    pub(crate) fn file_rows(&self, row_group: usize) -> Range<u64> {
        self.first_rows[row_group]..self.first_rows[row_group + 1]
    }

    /// The row group that holds a row of the file.
    pub(crate) fn row_group_of(&self, row: u64) -> usize {
        self.first_rows.partition_point(|&first| first <= row) - 1
    }

    pub(crate) fn rows(&self, row_group: usize) -> u32 {
        (self.first_rows[row_group + 1] - self.first_rows[row_group]) as u32
    }

    #[inline]
    pub(crate) fn chunk(&self, row_group: usize, leaf: usize) -> &ChunkEntry {
        let leaves = self.body.groups[row_group].chunks;
        &self.body.chunks[row_group * leaves..][..leaves][leaf]
    }

    /// One of a chunk's bounds as it is stored.
    #[inline]
    pub(super) fn bound(&self, row_group: usize, leaf: usize, end: End) -> Option<&[u8]> {
        Some(&self.body.bounds[self.chunk(row_group, leaf).statistics.bound(end)?])
    }

    /// The order that a row group declares.
    pub(crate) fn sorting(&self, row_group: usize) -> Option<&[SortingColumn]> {
        self.body.groups[row_group].sorting.as_deref()
    }

    pub(crate) fn origin(&self, file: &Arc<FileId>, row_group: usize, leaf: usize) -> Origin {
        Origin { file: Arc::clone(file), row_group, leaf: self.head.leaves().column(leaf) }
    }

    /// How a chunk's pages are compressed.
    pub(crate) fn compression(&self, row_group: usize, leaf: usize) -> Result<Compression, Fault> {
        let codec = Codec::of(self.chunk(row_group, leaf).codec)?;
        // From 3.0 on, Arrow C++ calls itself parquet-cpp-arrow.
        let writer = self.head.writer();
        Ok(match writer.starts_with("parquet-cpp version 1.") {
            true => Compression::Always(codec),
            false => Compression::Declared(codec),
        })
    }

    /// Where a chunk's pages are.
    pub(crate) fn chunk_range(&self, row_group: usize, leaf: usize) -> Result<Range<u64>> {
        let chunk = self.chunk(row_group, leaf);
        // Writers give zero for an offset that they do not have.
        let offsets = [chunk.dictionary_offset.get(), Some(chunk.data_offset)];
        let start = offsets.into_iter().flatten().filter(|&offset| offset > 0).min();
        match (start, u64::try_from(chunk.stored_bytes)) {
            (Some(start), Ok(len)) if !chunk.is_elsewhere => Ok(start as u64..start as u64 + len),
            _ => Err(Error::Chunk {
                file: self.name.clone(),
                row_group,
                column: self.head.leaves().columns()[leaf].path().string(),
                cause: "the footer places this chunk outside the file".into(),
            }),
        }
    }

    /// Whether only arrow-rs can read this chunk's pages and indexes.
    pub(crate) fn is_encrypted(&self, row_group: usize, leaf: usize) -> bool {
        self.chunk(row_group, leaf).is_encrypted
    }
}

/// `file` with the row count of its row groups. Some writers claim fewer, and arrow-rs would stop there.
fn with_row_count(file: &FileMetaData, rows: u64) -> FileMetaData {
    FileMetaData::new(
        file.version(),
        rows as i64,
        file.created_by().map(Into::into),
        file.key_value_metadata().cloned(),
        file.schema_descr_ptr(),
        file.column_orders().cloned(),
    )
}

const NOT_PARQUET: &str = "not a Parquet file, or a truncated one: it does not end with a footer";
