//! Filters by calculations, and folds, against [`reference`].

use super::costs::noise;
use super::reference::{self, Word, bits};
use super::round_trip::{Cell, cells};
use super::*;

const OPERATORS: [Arithmetic; 5] = {
    use Arithmetic::*;
    [Add, Subtract, Multiply, Divide, Remainder]
};
const FUNCTIONS: [Unary; 8] = {
    use Unary::*;
    [ToFloat, ToInteger, ToSingle, FloatKey, TotalOrder, Year, Month, Day]
};
const COMPARISONS: [Comparison; 4] = {
    use Comparison::*;
    [Equal, NotEqual, Less, LessOrEqual]
};

/// Columns, an operand for each, and a decoder for them.
struct Table {
    chunks: Vec<Chunk>,
    operands: Vec<Operand>,
    /// The operands' words in each row.
    rows: Vec<Vec<Word>>,
    decoder: GpuDecoder,
    counters: Arc<Counters>,
}

impl Table {
    fn new(columns: Vec<(Chunk, Operand, Vec<Word>)>) -> Self {
        let row = |row| columns.iter().map(|(.., words)| words[row]).collect();
        let rows = (0..columns[0].2.len()).map(row).collect();
        let (chunks, operands): (Vec<_>, _) = columns.into_iter().map(|own| (own.0, own.1)).unzip();
        let (demand, counters) =
            (Demand { result_bytes: 2 << 20, ..demand(&chunks) }, Arc::default());
        let decoder = block_on(gpus_with(&GpuOptions::default()).admit(demand, &counters)).unwrap();
        Self { chunks, operands, rows, decoder, counters }
    }

    fn of_words(columns: &[Vec<Word>]) -> Self {
        let column = |(index, words): (usize, &Vec<Word>)| {
            let data: ArrayRef = Arc::new(Int64Array::from(words.clone()));
            let chunk = written(&index.to_string(), &data, Layout::default());
            (chunk, Operand::Number(index), words.clone())
        };
        Self::new(columns.iter().enumerate().map(column).collect())
    }

    /// `steps` come after one for each operand.
    fn calculation(&self, mask: &RowMask, steps: &[Step], results: &[StepId]) -> Calculation {
        Calculation {
            slice: slice_of(&self.chunks, mask),
            operands: self.operands.clone(),
            steps: (0..self.operands.len()).map(Step::Operand).chain(steps.to_vec()).collect(),
            results: results.to_vec(),
        }
    }

    fn whole(&self, steps: &[Step], results: &[StepId]) -> Vec<Calculation> {
        vec![self.calculation(&RowMask::filled(self.rows.len(), true), steps, results)]
    }

    /// Checks a filter, and returns whether it gave an answer.
    fn filters(&mut self, work: Vec<Calculation>) -> bool {
        let expected = reference::filtered(&work, &self.rows);
        let actual = block_on(self.decoder.filter_calculated(work.clone())).unwrap();
        assert_eq!(actual, expected, "{:?}", work[0].steps);
        actual.is_some()
    }

    /// Checks a fold, and returns whether it gave an answer.
    fn folds(&mut self, work: Vec<Calculation>, slots: usize, measures: &[Measure]) -> bool {
        let expected = reference::folded(&work, &self.rows, slots, measures);
        let actual = block_on(self.decoder.fold(work.clone(), slots, measures.to_vec())).unwrap();
        assert_eq!(actual, expected, "{:?}", work.first().map(|own| &own.steps));
        actual.is_some()
    }
}

/// Every step that has only `a`, `b` and truths as arguments.
fn all_steps(a: StepId, b: StepId, [p, q]: [StepId; 2], sieves: &[Arc<Sieve>]) -> Vec<Step> {
    let mut steps = vec![
        Step::FloorDivide(a, 7),
        Step::Within(a, -1, i64::MAX - 1),
        Step::Chain(a, b),
        Step::And(p, q),
        Step::Or(p, q),
        Step::IsNull(a),
        Step::If(p, a, b),
    ];
    steps.extend(OPERATORS.map(|operator| Step::Integer(a, operator, b)));
    steps.extend(OPERATORS.map(|operator| Step::Float(a, operator, b)));
    steps.extend(FUNCTIONS.map(|function| Step::Unary(function, a)));
    steps.extend(COMPARISONS.map(|comparison| Step::Compare(a, comparison, b)));
    steps.extend(sieves.iter().map(|sieve| Step::InSieve(a, Arc::clone(sieve))));
    steps
}

fn sieves() -> Vec<Arc<Sieve>> {
    let sieves = [Sieve::for_keys(-7, 1 << 20, 9), Sieve::for_fingerprints(9)];
    let fill = |mut sieve: Sieve| {
        sieve.extend([-7, 0, 2, 1 << 20]);
        Arc::new(sieve)
    };
    sieves.map(fill).into()
}

#[test]
fn every_step_is_exact_or_gives_up_at_the_edges() {
    let integers = [0, 1, -1, 2, -7, 1 << 32, 3_037_000_500, i64::MAX, i64::MIN];
    let days = [DAYS.0 - 1, DAYS.0, 11_016, DAYS.1, DAYS.1 + 1];
    let floats = [0.1, -2.5, 1e300, 2f64.powi(62), -2f64.powi(62), f64::INFINITY, f64::NAN];
    let edges = integers.into_iter().chain(days).chain(floats.map(bits)).map(Some).chain([None]);
    let (edges, truths) = (Vec::from_iter(edges), [Some(0), Some(1), None]);
    let rows = edges.len() * edges.len();
    let column = |word: &dyn Fn(usize) -> Word| (0..rows).map(word).collect();
    let mut table = Table::of_words(&[
        column(&|row| edges[row / edges.len()]),
        column(&|row| edges[row % edges.len()]),
        column(&|row| truths[row % 3]),
        column(&|row| truths[row / 3 % 3]),
        column(&|row| Some(row as i64)),
    ]);
    let mut random = Random(1);
    for step in all_steps(0, 1, [2, 3], &sieves()) {
        let (steps, results) = (slice::from_ref(&step), [4, 5]);
        let is_ordinary = |row: usize| reference::take(&step, &[], &table.rows[row]).is_some();
        let ordinary = mask_of(rows, is_ordinary);
        // Each row has a slot of its own, so the table is the step's words.
        let work = vec![table.calculation(&ordinary, steps, &results)];
        assert!(table.folds(work, rows, &[Measure::Max]));
        let others: Vec<_> = (0..rows).filter(|&row| !ordinary.get(row)).collect();
        for _ in 0..others.len().min(12) {
            let row = others[random.below(others.len())];
            let work = vec![table.calculation(&mask_of(rows, |own| own == row), steps, &[2])];
            assert!(!table.filters(work));
        }
    }
}

#[test]
fn operands_are_read_from_every_type_and_encoding() {
    use DataType::*;
    const ROWS: usize = 700;
    let mut random = Random(2);
    let types = [Boolean, Int8, UInt32, Int64, UInt64, Float32, Float64, Decimal128(25, 3)];
    for data_type in types {
        for (index, layout) in Layout::encodings(&data_type).into_iter().enumerate() {
            let data = random.array(&data_type, ROWS, index != 1).unwrap();
            let chunk = written("numbers", &data, Layout { v2: index % 2 == 0, ..layout });
            let key = |cell: Option<Cell>| match cell {
                Some(Cell::Key(key)) => i64::try_from(key).map(Some),
                _ => Ok(None),
            };
            let words: Vec<_> = if data_type.is_floating() {
                let floats = cast(&data, &Float64).unwrap();
                let floats = floats.as_primitive::<arrow::datatypes::Float64Type>().iter();
                floats.map(|float| Ok(float.map(bits))).collect()
            } else {
                cells(&chunk.column, &data).unwrap().into_iter().map(key).collect()
            };
            let fitting = mask_of(ROWS, |row| words[row].is_ok());
            let words = words.into_iter().map(Result::unwrap_or_default).collect();
            let mut table = Table::new(vec![(chunk, Operand::Number(0), words)]);
            let (steps, results) = ([Step::Constant(Some(0))], [1, 0, 0, 0]);
            let measures = [Measure::Sum, Measure::Min, Measure::Max];
            assert!(table.folds(vec![table.calculation(&fitting, &steps, &results)], 1, &measures));
            let all = table.decoder.fold(table.whole(&steps, &results), 1, measures.to_vec());
            assert_eq!(block_on(all).unwrap().is_some(), fitting.count() == ROWS);
        }
    }
}

/// A column of a few strings, each of which is looked up as a number or as NULL.
fn looked_up(random: &mut Random, column: usize, rows: usize) -> (Chunk, Operand, Vec<Word>) {
    // Each entry first occurs in the row of its own number, so that is its code.
    let code = |row| Some(if row < 9 { row } else { random.below(10) }).filter(|&code| code < 9);
    let codes: Vec<_> = (0..rows).map(code).collect();
    let strings = codes.iter().map(|code| code.map(|code| format!("entry {code}")));
    let data: ArrayRef = Arc::new(StringArray::from_iter(strings));
    let word = |entry: i64| (entry != 4).then_some(entry * entry - 9);
    let words = Int64Array::from_iter((-3..10).map(word)).slice(3, 10);
    let chunk = written("codes", &data, layout(Written::PLAIN, 1 << 20, 400));
    let of_rows = codes.iter().map(|code| word(code.unwrap_or(9) as i64)).collect();
    (chunk, Operand::Lookup(column, words), of_rows)
}

#[test]
fn random_calculations_filter_and_fold_into_tables_of_any_size() {
    const ROWS: usize = 1500;
    let (mut random, sieves) = (Random(3), sieves());
    let mut columns = Vec::new();
    for (index, layout) in Layout::encodings(&DataType::Int16).into_iter().enumerate() {
        let data = random.array(&DataType::Int16, ROWS, index > 0).unwrap();
        let words = data.as_primitive::<arrow::datatypes::Int16Type>().iter();
        let chunk = written(&index.to_string(), &data, Layout { page_rows: 170, ..layout });
        columns.push((
            chunk,
            Operand::Number(index),
            words.map(|own| own.map(i64::from)).collect(),
        ));
    }
    columns.push(looked_up(&mut random, columns.len(), ROWS));
    let strings = random.array(&DataType::Utf8, ROWS, true).unwrap();
    let present = (0..ROWS).map(|row| strings.is_valid(row).then_some(0)).collect();
    let chunk = written("strings", &strings, layout(Written::PLAIN, 400, 300));
    columns.push((chunk, Operand::Presence(columns.len()), present));
    let mut table = Table::new(columns);

    for slots in [1, 4, 30, 150, 2500] {
        let first = table.operands.len();
        let mut steps = vec![Step::Constant(None), Step::Constant(Some(3)), Step::IsNull(1)];
        let (mut words, mut truths) = (table.rows.clone(), vec![first, first + 2]);
        let add = |words: &[Vec<Word>], step: &Step| -> Option<Vec<Vec<Word>>> {
            let longer =
                |row: &Vec<Word>| Some([row, &[reference::take(step, &[], row)?][..]].concat());
            words.iter().map(longer).collect()
        };
        steps.iter().for_each(|step| words = add(&words, step).unwrap());
        // Only steps that give up on no row are kept.
        while steps.len() < 30 {
            let [a, b] = [(); 2].map(|()| random.below(first + steps.len()));
            let pair = [(); 2].map(|()| truths[random.below(truths.len())]);
            let choices = all_steps(a, b, pair, &sieves);
            let step = &choices[random.below(choices.len())];
            let Some(longer) = add(&words, step) else { continue };
            if matches!(step, Step::Compare(..) | Step::And(..) | Step::Or(..) | Step::InSieve(..))
            {
                truths.push(first + steps.len());
            }
            words = longer;
            steps.push(step.clone());
        }
        let next = first + steps.len();
        steps.extend([
            Step::Integer(0, Arithmetic::Multiply, 0),
            Step::Constant(Some(slots as i64)),
            Step::Integer(next, Arithmetic::Remainder, next + 1),
            Step::Unary(Unary::ToFloat, 2),
        ]);
        let masks = [(0, 513, 1), (513, 600, 2), (1113, 387, 50)]
            .map(|(first_row, rows, one_in)| (first_row, random.mask(rows, one_in)));
        let work = |table: &Table, results: &[StepId]| {
            let part = |(first_row, mask): &(u32, RowMask)| {
                let mut own = table.calculation(mask, &steps, results);
                own.slice.first_row = *first_row;
                own
            };
            masks.iter().map(part).collect()
        };
        let syncs = table.counters.syncs.load(Relaxed);
        assert!(table.filters(work(&table, &truths[truths.len() - 1..])));
        let kinds = [Measure::Sum, Measure::Min, Measure::Max, Measure::Count, Measure::Sum];
        let measures = [&[Measure::FloatSum, Measure::Sum][..], &kinds].concat();
        let results = [[next + 2, next + 3, first - 2].to_vec(), Vec::from_iter(next - 5..next)];
        assert!(table.folds(work(&table, &results.concat()), slots, &measures));
        // The first call that uses a large sieve waits for its upload.
        assert!(table.counters.syncs.load(Relaxed) - syncs <= 3);
    }
}

#[test]
fn sums_are_exact_past_64_bits_and_a_nan_gives_up() {
    let big = |row: i64| Some(if row % 3 == 0 { i64::MIN + row } else { i64::MAX - row });
    let floats = |row| Some(bits([f64::INFINITY, 1.0, f64::NEG_INFINITY][row as usize % 3]));
    let columns = [|row| Some(row % 3), big, floats].map(|word| (0..5000).map(word).collect());
    let mut table = Table::of_words(&columns);
    let (zero, measures) = ([Step::Constant(Some(0))], [Measure::Sum, Measure::FloatSum]);
    for slots in [3, 3000] {
        assert!(table.folds(table.whole(&zero, &[0, 1, 2]), slots, &measures));
        assert!(table.folds(table.whole(&zero, &[3, 1, 3]), slots, &measures));
        assert!(!table.folds(table.whole(&zero, &[3, 1, 2]), slots, &measures));
    }
}

#[test]
fn folds_need_no_chunks_measures_or_slices_but_every_row_needs_a_slot() {
    let mut table = Table::of_words(&[(0..2100).map(Some).collect()]);
    let mask = Random(4).mask(2100, 3);
    for (slot, slots) in
        [(Some(0), 1), (Some(4), 5), (Some(5), 5), (Some(-1), 5), (None, 5), (Some(0), 0)]
    {
        let (steps, results) = (vec![Step::Constant(slot)], vec![0]);
        let own = Calculation { slice: slice_of(&[], &mask), operands: Vec::new(), steps, results };
        table.folds(vec![own.clone(), own], slots, &[]);
    }
    assert!(table.folds(Vec::new(), 2, &[Measure::Sum]));
    assert!(table.folds(Vec::new(), 0, &[Measure::Sum]));
}

#[test]
fn long_calculations_reuse_registers_and_what_is_too_large_is_declined() {
    let columns: Vec<Vec<_>> =
        (0..40).map(|by| (0..70).map(|row| Some(row * by)).collect()).collect();
    let mut table = Table::of_words(&columns);
    let most = table.decoder.capabilities().calculated_steps;
    let add = |a, b| Step::Integer(a, Arithmetic::Add, b);
    // Each adds a column to the step before.
    let chain = |len: usize| Vec::from_iter((40..len).map(|id| add(id % 2, id - 1)));
    assert!(
        most >= 96 && table.folds(table.whole(&chain(most), &[0, most - 1]), 1, &[Measure::Sum])
    );
    let results = Vec::from_iter([0].into_iter().chain(0..40).chain(0..120));
    assert!(table.folds(table.whole(&chain(120), &results), 1, &[Measure::Sum; 160]));

    let mut declines = |work: &dyn Fn(&Table) -> Vec<Calculation>, slots| {
        let work = work(&table);
        block_on(table.decoder.fold(work, slots, vec![Measure::Sum])).unwrap().is_none()
    };
    assert!(declines(&|table| table.whole(&chain(most + 1), &[0, most]), 1));
    // Every column is added in twice, so all of them are needed at once.
    let twice = Vec::from_iter((40..120).map(|id| add(id % 40, id - 1)));
    assert!(declines(&|table| table.whole(&twice, &[0, 119]), 1));
    for slots in [1 << 20, usize::MAX] {
        assert!(declines(&|table| table.whole(&[], &[0, 1]), slots));
    }
    assert!(!declines(&|table| table.whole(&[], &[0, 1]), 1));
}

#[test]
fn only_the_table_comes_down_from_cached_chunks_in_one_sync() {
    const SLOTS: usize = 2500;
    isolated(&[], || {
        let gpus = emulated(&GpuOptions { cache_bytes: 1 << 20, ..GpuOptions::default() }).unwrap();
        let data = noise(9000, SLOTS);
        let file = written("cached", &data, layout(Written::PLAIN, 1 << 20, 1000));
        let key = ChunkKey { file: Arc::clone(&file.origin.file), row_group: 0, leaf: 0 };
        let (mut keeper, _) = admit(&gpus, slice::from_ref(&file));
        assert!(matches!(keeper.look_up(&key, demand([&file])), Cached::Wanted));
        let mut kept = block_on(keeper.keep(vec![(key, file.clone())])).unwrap();
        let WholeChunk { dictionary, pages, resident } = kept.remove(0).unwrap();

        let (decoder, counters) = admit(&gpus, slice::from_ref(&file));
        let words = data.as_primitive::<arrow::datatypes::Int64Type>().iter();
        let mut table = Table {
            chunks: vec![Chunk { dictionary, pages, resident, ..file }],
            operands: vec![Operand::Number(0)],
            rows: words.map(|word| vec![word]).collect(),
            decoder,
            counters,
        };
        let held = gpus.memory_in_use();
        assert!(table.folds(table.whole(&[], &[0, 0, 0]), SLOTS, &[Measure::Sum, Measure::Count]));
        let Counters { syncs, bytes_to_device, bytes_from_device, .. } = &*table.counters;
        let [syncs, up, down] =
            [syncs, bytes_to_device, bytes_from_device].map(|own| own.load(Relaxed) as usize);
        assert!(syncs == 1 && up < 1024 && down < 12 * SLOTS + 256, "{syncs} {up} {down}");
        assert!(table.filters(table.whole(&[Step::IsNull(0)], &[1])));
        assert_eq!(gpus.memory_in_use(), held);
    });
}
