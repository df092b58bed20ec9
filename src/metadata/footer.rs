//! A file's footer.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use arrow::datatypes::SchemaRef;
use bytes::Bytes;
use parquet::DecodeResult;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::arrow::async_reader::AsyncFileReader;
use parquet::arrow::parquet_to_arrow_schema;
#[cfg(feature = "encryption")]
use parquet::encryption::decrypt::FileDecryptionProperties;
use parquet::file::metadata::{
    ColumnChunkMetaData, FileMetaData, FooterTail, PageIndexPolicy, ParquetMetaData,
    ParquetMetaDataBuilder, ParquetMetaDataOptions, ParquetMetaDataPushDecoder,
    ParquetStatisticsPolicy,
};

use super::index::Indexes;
use crate::decode::{Codec, Compression, Fault, FileId, Origin};
use crate::error::guarded;
use crate::io::{Source, Stamp};
use crate::{Error, Result};

/// The longest footer that is read.
const MAX_FOOTER: u64 = 512 << 20;
/// How much of a local file's end is read for the footer at first.
const LOCAL_TAIL: u64 = 16 << 10;

/// How to read a footer.
#[derive(Clone, Debug, Default)]
pub(crate) struct FooterOptions {
    /// How much of a remote file's end to ask for at first.
    pub size_hint: Option<usize>,
    #[cfg(feature = "encryption")]
    pub keys: Option<Arc<FileDecryptionProperties>>,
}

impl FooterOptions {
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
    parquet: Arc<ParquetMetaData>,
    /// Each row group's first row, then the file's row count.
    first_rows: Vec<u64>,
    schema: OnceLock<SchemaRef>,
    pub(super) indexes: Arc<Indexes>,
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
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let name = name.into();
        let leaves = parquet.file_metadata().schema_descr().num_columns();
        let mut first_rows = vec![0];
        for (index, group) in parquet.row_groups().iter().enumerate() {
            let rows = i32::try_from(group.num_rows()).ok().filter(|&rows| rows >= 0);
            let rows = rows.filter(|_| group.num_columns() == leaves).ok_or_else(|| {
                let (rows, columns) = (group.num_rows(), group.num_columns());
                Error::file(
                    &name,
                    format!("row group {index} claims {rows} rows of {columns} columns"),
                )
            })?;
            first_rows.push(first_rows[index] + rows as u64);
        }
        let indexes = Arc::new(Indexes::new(&parquet));
        let corrected = with_row_count(parquet.file_metadata(), first_rows[first_rows.len() - 1]);
        let mut builder = parquet.into_builder();
        let given = builder.take_page_index();
        if let Some(file) = corrected {
            builder = ParquetMetaDataBuilder::new(file).set_row_groups(builder.take_row_groups());
        }
        let parquet = builder.set_page_index(Some(Arc::clone(&indexes) as _)).build();
        let metadata = Self {
            name,
            footer_size: parquet.memory_size(),
            parquet: Arc::new(parquet),
            first_rows,
            schema: OnceLock::new(),
            indexes,
            serial: SERIALS.fetch_add(1, Relaxed),
            local_file: None,
        };
        if let Some(given) = given {
            metadata.adopt_page_index(&*given);
        }
        Ok(metadata)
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

    fn parse(name: &str, tail: Bytes, _options: &FooterOptions) -> Result<Self> {
        let (expected, actual) = (Self::footer_len(name, &tail)?, tail.len() as u64);
        if actual < expected {
            let what = "the footer";
            return Err(Error::Length { what, expected, actual });
        }
        if tail.ends_with(b"PAR1") {
            crate::decode::check_schema(&tail[(actual - expected) as usize..])
                .map_err(|cause| Error::file(name, format!("cannot read the footer: {cause}")))?;
        }
        let decoded = guarded(|| {
            let decoder = ParquetMetaDataPushDecoder::try_new(actual)?;
            #[cfg(feature = "encryption")]
            let decoder = decoder.with_file_decryption_properties(_options.keys.clone());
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
        // Compared as text, since a NaN among the statistics equals nothing.
        let text =
            |own: &Self| format!("{:?}", (own.parquet.file_metadata(), own.parquet.row_groups()));
        text(self) == text(other)
    }

    /// What errors call the file.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The footer as arrow-rs has it. One that was parsed here has no size statistics.
    pub fn parquet(&self) -> &Arc<ParquetMetaData> {
        &self.parquet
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
        if let Some(schema) = self.schema.get() {
            return Ok(schema);
        }
        let file = self.parquet.file_metadata();
        let schema =
            guarded(|| parquet_to_arrow_schema(file.schema_descr(), file.key_value_metadata()))
                .map_err(|cause| {
                    Error::file(&self.name, format!("cannot read the schema: {cause}"))
                })?;
        Ok(self.schema.get_or_init(|| Arc::new(schema)))
    }

    /// A schema that a caller has declared for the file, if its columns can be read as that.
    pub(crate) fn check_schema(&self, declared: &SchemaRef) -> Result<SchemaRef> {
        let options = ArrowReaderOptions::new().with_schema(Arc::clone(declared));
        guarded(|| ArrowReaderMetadata::try_new(Arc::clone(&self.parquet), options))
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

    pub(crate) fn chunk(&self, row_group: usize, leaf: usize) -> &ColumnChunkMetaData {
        self.parquet.row_group(row_group).column(leaf)
    }

    pub(crate) fn origin(&self, file: &Arc<FileId>, row_group: usize, leaf: usize) -> Origin {
        Origin {
            file: Arc::clone(file),
            row_group,
            leaf: self.chunk(row_group, leaf).column_descr_ptr(),
        }
    }

    /// How a chunk's pages are compressed.
    pub(crate) fn compression(&self, row_group: usize, leaf: usize) -> Result<Compression, Fault> {
        let codec = Codec::of(self.chunk(row_group, leaf))?;
        // From 3.0 on, Arrow C++ calls itself parquet-cpp-arrow.
        let writer = self.parquet.file_metadata().created_by().unwrap_or_default();
        Ok(match writer.starts_with("parquet-cpp version 1.") {
            true => Compression::Always(codec),
            false => Compression::Declared(codec),
        })
    }

    /// Where a chunk's pages are.
    pub(crate) fn chunk_range(&self, row_group: usize, leaf: usize) -> Result<Range<u64>> {
        let chunk = self.chunk(row_group, leaf);
        // Writers give zero for an offset that they do not have.
        let offsets = [chunk.dictionary_page_offset(), Some(chunk.data_page_offset())];
        let start = offsets.into_iter().flatten().filter(|&offset| offset > 0).min();
        match (start, u64::try_from(chunk.compressed_size())) {
            (Some(start), Ok(len)) if chunk.file_path().is_none_or(str::is_empty) => {
                Ok(start as u64..start as u64 + len)
            }
            _ => Err(Error::Chunk {
                file: self.name.clone(),
                row_group,
                column: chunk.column_path().string(),
                cause: "the footer places this chunk outside the file".into(),
            }),
        }
    }

    /// Whether only arrow-rs can read this chunk's pages and indexes.
    pub(crate) fn is_encrypted(&self, _row_group: usize, _leaf: usize) -> bool {
        #[cfg(feature = "encryption")]
        return self.chunk(_row_group, _leaf).crypto_metadata().is_some();
        #[cfg(not(feature = "encryption"))]
        false
    }

    /// Whether every data page of a chunk holds dictionary codes, if the footer says.
    pub(crate) fn is_all_codes(&self, row_group: usize, leaf: usize) -> Option<bool> {
        use parquet::basic::Encoding::{PLAIN_DICTIONARY, RLE_DICTIONARY};
        let used = self.chunk(row_group, leaf).page_encoding_stats_mask()?;
        Some(used.is_only(RLE_DICTIONARY) || used.is_only(PLAIN_DICTIONARY))
    }
}

/// `file` with the row count of its row groups, if it claims another. arrow-rs would read no more.
fn with_row_count(file: &FileMetaData, rows: u64) -> Option<FileMetaData> {
    (file.num_rows() != rows as i64).then(|| {
        FileMetaData::new(
            file.version(),
            rows as i64,
            file.created_by().map(Into::into),
            file.key_value_metadata().cloned(),
            file.schema_descr_ptr(),
            file.column_orders().cloned(),
        )
    })
}

const NOT_PARQUET: &str = "not a Parquet file, or a truncated one: it does not end with a footer";
