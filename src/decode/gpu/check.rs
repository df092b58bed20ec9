//! Checks a device's kernels against arrow-rs, on files generated in memory.

use std::iter::once_with;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Scalar, StringArray, new_null_array};
use arrow::compute::kernels::cmp::{gt_eq, lt};
use arrow::compute::kernels::comparison::like;
use arrow::compute::{cast, filter};
use arrow::datatypes::{DataType, Int64Type, TimeUnit};
use futures::executor::block_on;
use parquet::basic::{Compression, Encoding};

use super::device::Gpu;
use super::sample::{Layout, Random, Sample, demand, list_of, read_all, read_elements};
use super::{GpuOptions, Gpus, check_calculations};
use crate::Result;
use crate::decode::{
    ByteRange, Chunk, Column, ColumnTest, Comparison, Decoder, Form, KeySet, Number, Passing,
    Pattern, Program, RowMask, Sieve, Sifted, Slice, Test, fingerprint,
};

const ROWS: usize = 700;

/// The outcome of one case of the self-check.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Check {
    /// The type, encoding, page version and codec, or what else was checked.
    pub name: String,
    /// What went wrong, if anything.
    pub outcome: Result<(), String>,
}

impl Check {
    /// From a comparison with `oracle` that says what differed, if anything did.
    fn new(name: String, difference: Result<Option<&str>>, oracle: &str) -> Self {
        let outcome = match difference {
            Ok(None) => Ok(()),
            Ok(Some(difference)) => Err(format!("{difference} than {oracle}")),
            Err(error) => Err(error.to_string()),
        };
        Self { name, outcome }
    }
}

struct Case {
    data_type: DataType,
    layout: Layout,
    rows: usize,
}

/// Gives each case another page version and codec.
fn vary(cases: impl Iterator<Item = (DataType, Layout)>) -> Vec<Case> {
    let codecs = [
        Compression::SNAPPY,
        Compression::ZSTD(Default::default()),
        Compression::LZ4_RAW,
        Compression::UNCOMPRESSED,
    ];
    let case = |(index, (data_type, layout)): (usize, (DataType, Layout))| Case {
        data_type,
        layout: Layout { v2: index % 3 == 1, compression: codecs[index % codecs.len()], ..layout },
        rows: ROWS,
    };
    cases.enumerate().map(case).collect()
}

/// One page of strings that is long enough for a codec to split it across warps.
fn large_page(compression: Compression) -> Case {
    let rows = 10_000;
    let layout = Layout { compression, page_rows: rows, ..Layout::default() };
    Case { data_type: DataType::Utf8View, layout, rows }
}

/// A test of a sieve that is given every third of the rows' `members`, and the rows that pass it.
fn sifted(mut sieve: Sieve, members: &[Option<i64>]) -> (Test, BooleanArray) {
    sieve.extend(members.iter().step_by(3).flatten().copied());
    let passed = members.iter().map(|member| member.map(|own| sieve.contains(own))).collect();
    let (sieve, ranges) = (Arc::new(sieve), Box::new(Test::Always(true)));
    (Test::Sifted(Sifted { sieve, ranges, passing: Passing::InSieve }), passed)
}

/// A program on the chunk and the rows that arrow-rs finds for it, for each kind that applies.
fn filters(chunk: &Chunk, data: &ArrayRef) -> Result<Vec<(Program, BooleanArray)>> {
    let column_test = |test, null_passes| {
        Program::Column(ColumnTest {
            column: 0,
            null_passes,
            test: Some(Arc::new(test)),
            codes: None,
        })
    };
    if chunk.column.list.is_some() {
        return Ok(Vec::new());
    }
    let mut filters = vec![
        (column_test(Test::Always(false), true), arrow::compute::is_null(data)?),
        (Program::Compare(0, Comparison::LessOrEqual, 0), gt_eq(data, data)?),
    ];
    if chunk.column.number() == Some(Number::Signed) {
        // The value under a null is zero.
        let zero =
            new_null_array(data.data_type(), 1).to_data().into_builder().nulls(None).build()?;
        let negative = Test::Keys(KeySet::new(vec![(i128::MIN, -1)]));
        filters.push((
            column_test(negative, false),
            lt(data, &Scalar::new(arrow::array::make_array(zero)))?,
        ));
    }
    if let Some(keys) = data.as_primitive_opt::<Int64Type>() {
        // Large enough to be shared by passes.
        let (test, passed) = sifted(Sieve::for_fingerprints(1 << 14), &Vec::from_iter(keys));
        filters.push((column_test(test, false), passed));
    }
    if chunk.column.is_bytes() {
        let strings = cast(data, &DataType::Utf8)?;
        let member = |text: Option<&str>| Some(fingerprint(text?.as_bytes()) as i64);
        let members: Vec<_> = strings.as_string::<i32>().iter().map(member).collect();
        let (test, passed) = sifted(Sieve::for_fingerprints(members.len()), &members);
        filters.push((column_test(test, false), passed));
        let from_b = Test::Bytes(vec![ByteRange { start: b"b".to_vec(), end: None }]);
        let pattern = Test::Like(Pattern {
            prefix: Vec::new(),
            middle: vec![b"a".to_vec()],
            suffix: b"1".to_vec(),
            negated: false,
        });
        filters.push((column_test(from_b, false), gt_eq(&strings, &StringArray::new_scalar("b"))?));
        filters
            .push((column_test(pattern, false), like(&strings, &StringArray::new_scalar("%a%1"))?));
    }
    Ok(filters)
}

impl Case {
    fn name(&self) -> String {
        let Layout { encoding, v2, compression, .. } = self.layout;
        let encoding = match self.layout.dictionary_bytes {
            0 => encoding.to_string(),
            1..0x10000 => format!("dictionary then {encoding}"),
            _ => "dictionary".to_owned(),
        };
        let codec = compression.to_string();
        let codec = codec.split('(').next().unwrap_or_default();
        format!(
            "{}, {encoding}, V{}, {codec}, {} rows",
            self.data_type,
            1 + u8::from(v2),
            self.rows
        )
    }

    /// Returns the step at which the kernels and arrow-rs differ, if they do.
    async fn compare(&self, gpus: &Gpus) -> Result<Option<&'static str>> {
        let mut random = Random(crc32fast::hash(self.name().as_bytes()).into());
        let data = random.array(&self.data_type, self.rows, true)?;
        let sample = Sample::write("self-check", data, self.layout)?;
        let (chunk, expected) = (sample.chunk()?, sample.read_with_arrow()?);
        let mut decoder = gpus.admit(demand([&chunk]), &Arc::default()).await?;
        let slice = |mask: &RowMask| Slice {
            first_row: 0,
            mask: mask.clone(),
            chunks: vec![chunk.clone()],
        };
        let masks = [1, 2, 40].map(|one_in| random.mask(self.rows, one_in));

        let filters = filters(&chunk, &expected)?;
        let work = filters.iter().map(|(program, _)| (slice(&masks[1]), program.clone()));
        for (passed, (_, results)) in decoder.filter(work.collect()).await?.iter().zip(&filters) {
            let mut wanted = RowMask::from_selection(results);
            wanted.intersect(&masks[1]);
            if *passed != wanted {
                return Ok(Some("a filter passed other rows"));
            }
        }
        let mut slices = masks.each_ref().map(slice);
        let coded = Column { form: Form::Dictionary, ..(*chunk.column).clone() };
        slices[1].chunks[0].column = Arc::new(coded);
        let readers = decoder.select(slices.into()).await?;
        for (mut readers, mask) in readers.into_iter().zip(masks) {
            if chunk.column.list.is_some() {
                let actual = read_elements(&mut *readers[0], &mask, 500)?;
                let wanted = sample.elements(0, &mask)?;
                if actual.levels != wanted.levels || *actual.values != *wanted.values {
                    return Ok(Some("a selection gave other elements"));
                }
                continue;
            }
            let actual = read_all(&mut *readers[0], &mask, 500)?;
            if *actual != *filter(&expected, &BooleanArray::new(mask.into_bitmap(), None))? {
                return Ok(Some("a selection gave other values"));
            }
        }
        Ok(None)
    }

    fn run(&self, gpus: &Gpus) -> Check {
        Check::new(self.name(), block_on(self.compare(gpus)), "arrow-rs")
    }
}

fn calculations(gpus: &Gpus) -> Check {
    Check::new("calculations".into(), block_on(check_calculations::compare(gpus)), "the host")
}

/// Runs every kernel at least once, and returns the first failure.
pub fn short(device: &'static Gpu) -> Result<(), String> {
    let encoded =
        |encoding, dictionary_bytes| Layout { encoding, dictionary_bytes, ..Layout::default() };
    let cases = [
        (DataType::Utf8View, encoded(Encoding::PLAIN, 400)),
        (DataType::Int64, encoded(Encoding::DELTA_BINARY_PACKED, 400)),
        (list_of(list_of(DataType::Int32, true), true), Layout::default()),
        (DataType::Utf8, encoded(Encoding::DELTA_BYTE_ARRAY, 0)),
    ];
    let gpus = Gpus::new(vec![device], &GpuOptions::default());
    let mut cases = vary(cases.into_iter());
    cases.push(large_page(Compression::SNAPPY));
    let mut checks =
        cases.iter().map(|case| case.run(&gpus)).chain(once_with(|| calculations(&gpus)));
    checks
        .try_for_each(|Check { name, outcome }| outcome.map_err(|cause| format!("{name}: {cause}")))
}

/// Checks every kernel on device `ordinal` against arrow-rs. It blocks, and fails only if the
/// device cannot be started.
pub fn self_check(ordinal: usize) -> Result<Vec<Check>> {
    use DataType::*;
    let gpus = Gpus::wait_for(&GpuOptions::only(ordinal))?;
    let types = [
        Boolean,
        Int8,
        UInt32,
        Timestamp(TimeUnit::Microsecond, None),
        Float64,
        Decimal128(15, 2),
        Decimal128(30, 2),
        FixedSizeBinary(7),
        Utf8View,
        list_of(Float32, false),
        list_of(Utf8, true),
        list_of(list_of(Int64, true), true),
    ];
    let layouts = |data_type: DataType| {
        Layout::encodings(&data_type).into_iter().map(move |layout| (data_type.clone(), layout))
    };
    let mut cases = vary(types.into_iter().flat_map(layouts));
    let codecs = [Compression::SNAPPY, Compression::ZSTD(Default::default()), Compression::LZ4_RAW];
    cases.extend(codecs.map(large_page));
    Ok(cases.iter().map(|case| case.run(&gpus)).chain(once_with(|| calculations(&gpus))).collect())
}
