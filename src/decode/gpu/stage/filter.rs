//! Launches `kernels/filter.cu`, for which it flattens programs to steps.

use std::collections::HashMap;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::mask::{self, Masks, Packed, Unpacked, bits_len};
use super::{DeviceColumn, Extent, blocks_for, has_codes, module, plain_len};
use crate::decode::gpu::memory::Lifetime;
use crate::decode::gpu::pages::{LoadedPages, Reads};
use crate::decode::gpu::queue::Queue;
use crate::decode::gpu::sieves;
use crate::decode::{
    Chunk, ColumnTest, Comparison, Conversion, KeySet, Passing, Program, RowMask, Sieve, Sifted,
    Slice, Test,
};
use crate::{Error, Result};

const KERNEL: &str = "filter_rows";
module!("filter": KERNEL);

const TILE_ROWS: usize = 1024;
const PASS: u16 = 0xffff;
const FAIL: u16 = 0xfffe;

/// The twin of `Test` in `kernels/filter.cu`.
#[derive(Clone, Copy)]
enum Kind {
    Always,
    KeyRanges,
    ByteRanges,
    Like,
    Compare,
}

/// The twin of `Text` in `kernels/filter.cu`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Text {
    data: u64,
    len: u32,
    is_endless: u32,
}

/// The twin of `Step` in `kernels/filter.cu`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Step {
    column: u64,
    other: u64,
    data: u64,
    sieve: u64,
    codes: u64,
    count: u32,
    if_true: u16,
    if_false: u16,
    test: u8,
    option: u8,
    null_passes: u8,
    is_negated: u8,
    unused: [u8; 4],
}

const _: () = assert!(size_of::<Step>() == 56);

impl Step {
    fn new(kind: Kind, data: u64, count: usize, option: u8) -> Self {
        Self { data, count: count as u32, test: kind as u8, option, ..Self::zeroed() }
    }
}

/// The twin of `Filter` in `kernels/filter.cu`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Filter {
    steps: u64,
    wanted: u64,
    passed: u64,
    first_tile: u32,
    first_row: u32,
    rows: u32,
    step_count: u16,
    entry: u16,
}

const _: () = assert!(size_of::<Filter>() == 40);

/// What one step asks.
#[derive(Clone, Copy)]
enum Question<'a> {
    Column(&'a ColumnTest),
    Compare(usize, Comparison, usize),
}

/// A program as questions in order, each with where its two answers lead.
struct Flat<'a> {
    steps: Vec<(Question<'a>, [u16; 2])>,
    entry: u16,
}

impl<'a> Flat<'a> {
    fn new(program: &'a Program) -> Result<Self> {
        let mut steps = Vec::new();
        let entry = Self::add(program, [PASS, FAIL], &mut steps)?;
        // A step is added after those that it leads to.
        let count = steps.len() as u16;
        let renumber = |step: u16| if step >= FAIL { step } else { count - 1 - step };
        let steps = steps.into_iter().rev().map(|(question, next)| (question, next.map(renumber)));
        Ok(Self { steps: steps.collect(), entry: renumber(entry) })
    }

    /// Returns the step with which `program` starts.
    fn add(
        program: &'a Program,
        [yes, no]: [u16; 2],
        steps: &mut Vec<(Question<'a>, [u16; 2])>,
    ) -> Result<u16> {
        let question = match program {
            Program::All(parts) => {
                return parts.iter().try_rfold(yes, |yes, part| Self::add(part, [yes, no], steps));
            }
            Program::Any(parts) => {
                return parts.iter().try_rfold(no, |no, part| Self::add(part, [yes, no], steps));
            }
            Program::Column(column_test) => Question::Column(column_test),
            &Program::Compare(left, comparison, right) => {
                Question::Compare(left, comparison, right)
            }
        };
        if steps.len() == usize::from(FAIL) {
            return Err(Error::Device(format!("a filter has more than {FAIL} tests")));
        }
        steps.push((question, [yes, no]));
        Ok(steps.len() as u16 - 1)
    }
}

/// Whether the device has to run a test on the chunk's dictionary entries.
fn reads_dictionary(column_test: &ColumnTest, chunk: &Chunk) -> bool {
    let reads_values = !matches!(column_test.test.as_deref(), None | Some(Test::Always(_)));
    reads_values && column_test.codes.is_none() && chunk.dictionary.is_some() && has_codes(chunk)
}

/// Puts the steps of one call on the device. Slices share tests and bitsets, which go up once.
struct Compiler<'a> {
    queue: &'a mut Queue,
    pages: &'a LoadedPages,
    tests: HashMap<*const Test, Step>,
    bitsets: HashMap<*const RowMask, u64>,
    /// Which entries pass, by the dictionary's address and the test.
    tested: HashMap<(u64, *const Test), u64>,
    columns: HashMap<*const Chunk, (DeviceColumn, u64)>,
    dictionaries: Vec<Filter>,
}

impl Compiler<'_> {
    fn column(&mut self, chunk: &Chunk) -> Result<(DeviceColumn, u64)> {
        if let Some(&known) = self.columns.get(&(chunk as *const _)) {
            return Ok(known);
        }
        let column = self.pages.column(self.queue, chunk)?;
        let known = (column, self.queue.put(&[column])?);
        self.columns.insert(chunk, known);
        Ok(known)
    }

    fn step(&mut self, question: Question, chunks: &[Chunk]) -> Result<Step> {
        const LESS: u8 = 1;
        const EQUAL: u8 = 2;
        const GREATER: u8 = 4;
        let (left, comparison, right) = match question {
            Question::Column(column_test) => {
                return self.column_test(column_test, &chunks[column_test.column]);
            }
            Question::Compare(left, comparison, right) => (left, comparison, right),
        };
        let orders = match comparison {
            Comparison::Equal => EQUAL,
            Comparison::NotEqual => LESS | GREATER,
            Comparison::Less => LESS,
            Comparison::LessOrEqual => LESS | EQUAL,
        };
        Ok(Step {
            column: self.column(&chunks[left])?.1,
            other: self.column(&chunks[right])?.1,
            ..Step::new(Kind::Compare, 0, 0, orders)
        })
    }

    fn column_test(&mut self, column_test: &ColumnTest, chunk: &Chunk) -> Result<Step> {
        let (column, address) = self.column(chunk)?;
        let mut step = match &column_test.test {
            Some(test) => self.test(test)?,
            None if column_test.codes.is_some() && chunk.is_all_codes() => {
                Step::new(Kind::Always, 0, 0, 0)
            }
            None => {
                return Err(Error::InvalidArgument(
                    "a column test has neither a test nor codes".into(),
                ));
            }
        };
        // An INT96 entry can fail to convert, which matters only if a wanted row uses it.
        let may_fail = matches!(chunk.column.conversion, Conversion::Int96 { .. });
        if let Some(codes) = &column_test.codes {
            step.codes = self.bitset(codes, column.entries)?;
        } else if let Some(test) = &column_test.test
            && reads_dictionary(column_test, chunk)
            && !may_fail
        {
            step.codes = self.test_dictionary(column, test, step)?;
        }
        Ok(Step {
            column: address,
            other: address,
            null_passes: column_test.null_passes.into(),
            ..step
        })
    }

    fn bitset(&mut self, codes: &Arc<RowMask>, entries: u32) -> Result<u64> {
        if codes.len() < entries as usize {
            return Err(Error::Length {
                what: "a column test's set of codes",
                expected: entries.into(),
                actual: codes.len() as u64,
            });
        }
        if let Some(&address) = self.bitsets.get(&Arc::as_ptr(codes)) {
            return Ok(address);
        }
        let address = self.queue.put(codes.words())?;
        self.bitsets.insert(Arc::as_ptr(codes), address);
        Ok(address)
    }

    /// Has `step` run on the column's dictionary. Returns where the entries that pass will be.
    fn test_dictionary(
        &mut self,
        column: DeviceColumn,
        test: &Arc<Test>,
        step: Step,
    ) -> Result<u64> {
        let key = (column.dictionary, Arc::as_ptr(test));
        if let Some(&passed) = self.tested.get(&key) {
            return Ok(passed);
        }
        let extent = Extent { page: column.dictionary, first: 0, end: column.entries };
        let entries =
            DeviceColumn { extents: self.queue.put(&[extent])?, extent_count: 1, ..column };
        let entries = self.queue.put(&[entries])?;
        let step = Step { column: entries, other: entries, if_true: PASS, if_false: FAIL, ..step };
        let passed = self.queue.take(bits_len(column.entries as usize), Lifetime::Call)?;
        self.dictionaries.push(Filter {
            steps: self.queue.put(&[step])?,
            passed,
            rows: column.entries,
            step_count: 1,
            ..Filter::zeroed()
        });
        self.tested.insert(key, passed);
        Ok(passed)
    }

    fn test(&mut self, test: &Arc<Test>) -> Result<Step> {
        if let Some(&step) = self.tests.get(&Arc::as_ptr(test)) {
            return Ok(step);
        }
        let step = self.new_test(test)?;
        self.tests.insert(Arc::as_ptr(test), step);
        Ok(step)
    }

    fn new_test(&mut self, test: &Test) -> Result<Step> {
        Ok(match test {
            &Test::Always(answer) => Step::new(Kind::Always, 0, 0, answer.into()),
            Test::Keys(keys) => self.keys(keys)?,
            Test::Bytes(ranges) => {
                let bounds =
                    ranges.iter().flat_map(|range| [Some(&range.start), range.end.as_ref()]);
                Step::new(Kind::ByteRanges, self.texts(bounds)?, ranges.len(), 0)
            }
            Test::Like(like) => {
                let parts = [&like.prefix, &like.suffix].into_iter().chain(&like.middle);
                let parts = self.texts(parts.map(Some))?;
                let step = Step::new(Kind::Like, parts, like.middle.len(), 0);
                Step { is_negated: like.negated.into(), ..step }
            }
            Test::Sifted(sifted) => self.sifted(sifted)?,
        })
    }

    fn sifted(&mut self, Sifted { sieve, ranges, passing }: &Sifted) -> Result<Step> {
        let address = sieves::place(self.queue, sieve)?;
        let is_negated = (*passing == Passing::OutsideRanges).into();
        // A join compares its keys again, so a sieve that has no room may pass every value.
        if *passing == Passing::InSieve
            || address.is_some() && matches!(**sieve, Sieve::Bitmap { .. })
        {
            let step = Step::new(Kind::Always, 0, 0, true.into());
            return Ok(Step { sieve: address.unwrap_or(0), is_negated, ..step });
        }
        if !matches!(**ranges, Test::Keys(_) | Test::Bytes(_) | Test::Always(_)) {
            return Err(Error::InvalidArgument("a sifted test has no ranges".into()));
        }
        // Exact ranges give the same answers without their sieve.
        Ok(Step { sieve: address.unwrap_or(0), is_negated, ..self.new_test(ranges)? })
    }

    fn keys(&mut self, keys: &KeySet) -> Result<Step> {
        let halves = |key: i128| [key as u64, (key >> 64) as u64];
        let bounds = keys.ranges().iter().flat_map(|&(low, high)| [low, high]).flat_map(halves);
        let bounds = self.queue.put(&bounds.collect::<Vec<_>>())?;
        Ok(Step::new(Kind::KeyRanges, bounds, keys.ranges().len(), 0))
    }

    /// `None` stands for a string after all others.
    fn texts<'t>(&mut self, texts: impl Iterator<Item = Option<&'t Vec<u8>>>) -> Result<u64> {
        let text = |bytes: Option<&Vec<u8>>| {
            let own = bytes.map_or(&[][..], Vec::as_slice);
            Ok(Text {
                data: self.queue.put(own)?,
                len: own.len() as u32,
                is_endless: bytes.is_none().into(),
            })
        };
        let texts = texts.map(text).collect::<Result<Vec<_>>>()?;
        self.queue.put(&texts)
    }
}

fn run(queue: &mut Queue, mut filters: Vec<Filter>, bytes: usize) -> Result<()> {
    let mut tiles = 0;
    for filter in &mut filters {
        filter.first_tile = tiles as u32;
        tiles += (filter.rows as usize).div_ceil(TILE_ROWS);
    }
    queue.timed_bytes = bytes;
    queue.run(KERNEL, &filters, blocks_for(tiles))
}

/// Queues all of a filter call, from the upload of its pages to the download of its masks.
pub fn launch(
    queue: &mut Queue,
    pages: &mut LoadedPages,
    masks: &Masks,
    work: &[(Slice, Program)],
) -> Result<Vec<Packed>> {
    let programs =
        work.iter().map(|(_, program)| Flat::new(program)).collect::<Result<Vec<_>>>()?;
    let mut chunks = Vec::new();
    for ((slice, _), program) in work.iter().zip(&programs) {
        let mut used = vec![None; slice.chunks.len()];
        let mut using = |column: usize, dictionary| {
            used[column] = used[column].max(Some(Reads::dictionary_if(dictionary)));
        };
        for &(question, _) in &program.steps {
            match question {
                Question::Column(column_test) => {
                    using(
                        column_test.column,
                        reads_dictionary(column_test, &slice.chunks[column_test.column]),
                    );
                }
                Question::Compare(left, _, right) => {
                    using(left, has_codes(&slice.chunks[left]));
                    using(right, has_codes(&slice.chunks[right]));
                }
            }
        }
        chunks
            .extend(slice.chunks.iter().zip(used).filter_map(|(chunk, used)| Some((chunk, used?))));
    }
    if chunks.iter().any(|(chunk, _)| chunk.column.list.is_some()) {
        return Err(Error::InvalidArgument("a list cannot be filtered on".into()));
    }
    pages.load(queue, &chunks)?;
    let wanted = masks.unpack(queue, work.iter().map(|(slice, _)| slice), Unpacked::Bits)?;

    let mut compiler = Compiler {
        queue,
        pages,
        tests: HashMap::new(),
        bitsets: HashMap::new(),
        tested: HashMap::new(),
        columns: HashMap::new(),
        dictionaries: Vec::new(),
    };
    let mut filters = Vec::new();
    for (((slice, _), program), wanted) in work.iter().zip(&programs).zip(wanted) {
        let step = |&(question, [if_true, if_false]): &(Question, [u16; 2])| {
            let step = compiler.step(question, &slice.chunks)?;
            Ok(Step { if_true, if_false, ..step })
        };
        let steps = program.steps.iter().map(step).collect::<Result<Vec<_>>>()?;
        filters.push(Filter {
            steps: compiler.queue.put(&steps)?,
            wanted,
            passed: compiler.queue.take(bits_len(slice.mask.len()), Lifetime::Pass)?,
            first_tile: 0,
            first_row: slice.first_row,
            rows: slice.mask.len() as u32,
            step_count: steps.len() as u16,
            entry: program.entry,
        });
    }
    let dictionaries = compiler.dictionaries;
    let passed: Vec<_> =
        filters.iter().map(|filter| (filter.passed, filter.rows as usize)).collect();
    let read = chunks
        .iter()
        .filter(|(_, reads)| *reads == Reads::DictionaryToo)
        .flat_map(|(chunk, _)| &chunk.dictionary);
    run(queue, dictionaries, read.map(|page| page.plain_len()).sum())?;
    run(queue, filters, chunks.iter().map(|(chunk, _)| plain_len(chunk)).sum())?;
    mask::pack(queue, &passed)
}
