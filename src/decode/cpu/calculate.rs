//! Takes [`Step`]s for a batch of rows, one step at a time.
//!
//! No row is checked for overflow. Each result carries its bounds, and a step whose arguments' bounds
//! do not rule out an overflow is given up for the whole batch.

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray};
use arrow::buffer::{BooleanBuffer, MutableBuffer, NullBuffer, ScalarBuffer};
use arrow::compute::{and_kleene, or_kleene};
use arrow::datatypes::{ArrowNativeType, DataType};

use super::simd::{self, vectorized, widest};
use crate::decode::{
    Arithmetic, Bounds, Comparison, RowMask, Step, UNBOUNDED, Unary, chain, civil_date, float_key,
};

/// A word for each row of a batch.
#[derive(Clone, Debug)]
pub struct Words {
    /// One for each row, or one for them all. That of a NULL is arbitrary.
    values: ScalarBuffer<i64>,
    rows: usize,
    /// Which rows are not NULL.
    pub nulls: Option<NullBuffer>,
    /// Of the words that are not NULL.
    pub bounds: Bounds,
}

fn float(word: i64) -> f64 {
    f64::from_bits(word as u64)
}

fn word(float: f64) -> i64 {
    float.to_bits() as i64
}

fn map<T>(values: &[T], convert: impl Fn(&T) -> i64) -> ScalarBuffer<i64> {
    let mut out = MutableBuffer::with_capacity(values.len() * 8);
    widest(
        #[inline(always)]
        |_| simd::append(&mut out, values, convert),
    );
    out.into()
}

fn collect(values: impl Iterator<Item = i64>) -> ScalarBuffer<i64> {
    let mut out = Vec::with_capacity(values.size_hint().0);
    widest(
        #[inline(always)]
        |_| simd::fill_spare(&mut out, values),
    );
    out.into()
}

/// The least and the greatest of `values`, of which there is at least one.
pub fn bounds_of(values: &[i64]) -> Bounds {
    widest(
        #[inline(always)]
        |_| {
            values
                .iter()
                .fold((i64::MAX, i64::MIN), |(low, high), &own| (low.min(own), high.max(own)))
        },
    )
}

/// `values`, with `filler` in the rows that are not `valid`.
fn filled(values: &[i64], valid: &NullBuffer, filler: i64) -> ScalarBuffer<i64> {
    let mut values = values.to_vec();
    (!valid.inner()).set_indices().for_each(|row| values[row] = filler);
    values.into()
}

impl Words {
    /// The same word, or NULL, in every row.
    pub fn constant(word: Option<i64>, rows: usize) -> Self {
        let value = word.unwrap_or(0);
        let nulls = word.is_none().then(|| NullBuffer::new_null(rows));
        Self { values: vec![value].into(), rows, nulls, bounds: (value, value) }
    }

    /// Zero in the rows of `array` that are not NULL.
    pub fn presence(array: &dyn Array) -> Self {
        Self { nulls: array.logical_nulls(), ..Self::constant(Some(0), array.len()) }
    }

    /// Whether values of a type can be words.
    pub fn can_hold(data_type: &DataType) -> bool {
        use DataType::*;
        let is_number = data_type.is_numeric() || data_type.is_temporal() || *data_type == Boolean;
        is_number && !matches!(data_type, Float16 | Decimal256(..) | Interval(_))
    }

    /// The words of an array of a type that they [can hold](Self::can_hold), if its values all fit.
    pub fn of(array: &ArrayRef) -> Option<Self> {
        fn natives<T: ArrowNativeType>(array: &ArrayRef) -> ScalarBuffer<T> {
            let data = array.to_data();
            ScalarBuffer::new(data.buffers()[0].clone(), data.offset(), data.len())
        }
        fn widened<T: ArrowNativeType + Into<i64>>(array: &ArrayRef) -> ScalarBuffer<i64> {
            map(&natives::<T>(array), |&value| value.into())
        }
        let data_type = array.data_type();
        let values = match (data_type, data_type.primitive_width()) {
            _ if !Self::can_hold(data_type) => return None,
            (DataType::Boolean, _) => return Some(Self::of_truths(array.as_boolean())),
            (DataType::Float32, _) => map(&natives::<f32>(array), |&value| word(value.into())),
            (DataType::UInt8, _) => widened::<u8>(array),
            (DataType::UInt16, _) => widened::<u16>(array),
            (DataType::UInt32, _) => widened::<u32>(array),
            (_, Some(1)) => widened::<i8>(array),
            (_, Some(2)) => widened::<i16>(array),
            (_, Some(4)) => widened::<i32>(array),
            (_, Some(8)) => natives(array),
            _ => {
                let wide = natives::<i128>(array);
                let halves: &[[i64; 2]] = bytemuck::cast_slice(&wide);
                let excess = widest(
                    #[inline(always)]
                    |_| halves.iter().fold(0, |any, [low, high]| any | (high ^ low >> 63)),
                );
                (excess == 0).then(|| map(halves, |[low, _]| *low))?
            }
        };
        let nulls = array.nulls().filter(|nulls| nulls.null_count() > 0).cloned();
        let mut words = Self { values, rows: array.len(), nulls, bounds: UNBOUNDED };
        if !data_type.is_floating() {
            words.bounds = words.measured_bounds();
        }
        (!data_type.is_unsigned_integer() || words.bounds.0 >= 0).then_some(words)
    }

    fn of_truths(truths: &BooleanArray) -> Self {
        let bits = RowMask::from_bitmap(truths.values());
        let mut values = vec![[0; 64]; bits.words().len()];
        widest(
            #[inline(always)]
            |_| {
                for (values, bits) in values.iter_mut().zip(bits.words()) {
                    (0..64).for_each(|bit| values[bit] = (bits >> bit & 1) as i64);
                }
            },
        );
        let (values, rows) = (ScalarBuffer::from(values.into_flattened()), truths.len());
        Self { values: values.slice(0, rows), rows, nulls: truths.nulls().cloned(), bounds: (0, 1) }
    }

    /// The least and the greatest word that is not NULL, which `bounds` may only enclose.
    pub fn measured_bounds(&self) -> Bounds {
        let first = match &self.nulls {
            Some(nulls) => nulls.valid_indices().next(),
            None => (self.rows > 0).then_some(0),
        };
        let Some(first) = first.map(|row| self.values[row % self.values.len()]) else {
            return (0, 0);
        };
        let values = if self.values.len() == 1 { self.values.clone() } else { self.or(first) };
        bounds_of(&values)
    }

    /// Whether no row has a word.
    pub fn is_all_null(&self) -> bool {
        self.nulls.as_ref().map_or(0, NullBuffer::null_count) == self.rows
    }

    /// A word for each row, which for a NULL is arbitrary.
    pub fn values(&self) -> ScalarBuffer<i64> {
        match self.values.len() == self.rows {
            true => self.values.clone(),
            false => vec![self.values[0]; self.rows].into(),
        }
    }

    /// A word for each row, which for a NULL is `filler`.
    pub fn or(&self, filler: i64) -> ScalarBuffer<i64> {
        match &self.nulls {
            Some(valid) => filled(&self.values(), valid, filler),
            None => self.values(),
        }
    }

    /// The words at `codes`, which are all in range.
    pub fn look_up(&self, codes: &[u32]) -> Self {
        let values = self.values();
        // A dictionary's only NULL is mostly its last entry, which no row may have.
        let highest = widest(
            #[inline(always)]
            |_| codes.iter().fold(0, |highest, &code| code.max(highest)),
        );
        let reached = self.nulls.as_ref().filter(|valid| {
            highest as usize + 1 == valid.len()
                || valid.null_count() > 1
                || valid.is_valid(valid.len() - 1)
        });
        let nulls = reached.and_then(|valid| {
            let is_valid = |row: usize| valid.is_valid(codes[row] as usize);
            Some(NullBuffer::new(BooleanBuffer::collect_bool(codes.len(), is_valid)))
                .filter(|nulls| nulls.null_count() > 0)
        });
        let values = map(codes, |&code| values[code as usize]);
        Self { values, rows: codes.len(), nulls, bounds: self.bounds }
    }

    /// The words as truths.
    pub fn truths(&self) -> BooleanArray {
        let values = self.values();
        let bits = vectorized(
            #[inline(always)]
            |isa| {
                let mut bits = Vec::with_capacity(self.rows.div_ceil(64));
                for values in values.chunks(64) {
                    bits.push(isa.test_word(values, |value| value != 0));
                }
                bits
            },
        );
        BooleanArray::new(RowMask::from_words(bits, self.rows).into_bitmap(), self.nulls.clone())
    }

    /// Whether `test` holds for any word that is not NULL. It does not for 1.
    fn any(&self, test: impl Fn(i64) -> bool) -> bool {
        self.or(1).iter().fold(false, |any, &value| any | test(value))
    }

    fn map(&self, convert: impl Fn(i64) -> i64) -> Self {
        Self { values: map(&self.values, |&value| convert(value)), ..self.clone() }
    }

    fn zip(&self, other: &Self, combine: impl Fn(i64, i64) -> i64) -> Self {
        let values = match (&*self.values, &*other.values) {
            (all, &[one]) => map(all, |&own| combine(own, one)),
            (&[one], all) => map(all, |&own| combine(one, own)),
            (left, right) => collect(left.iter().zip(right).map(|(&a, &b)| combine(a, b))),
        };
        let nulls = NullBuffer::union(self.nulls.as_ref(), other.nulls.as_ref());
        Self { values, rows: self.rows, nulls, bounds: UNBOUNDED }
    }

    fn choose(&self, yes: &Self, no: &Self) -> Self {
        let (conditions, when_true, otherwise) = (self.or(0), yes.values(), no.values());
        let rows = conditions.iter().zip(when_true.iter().zip(&otherwise));
        let values = collect(rows.map(|(&own, (&yes, &no))| if own != 0 { yes } else { no }));
        let nulls = (yes.nulls.is_some() || no.nulls.is_some()).then(|| {
            let chosen = RowMask::from_selection(&self.truths()).into_bitmap();
            let among = |rows: BooleanBuffer, words: &Self| match &words.nulls {
                Some(valid) => &rows & valid.inner(),
                None => rows,
            };
            NullBuffer::new(&among(!&chosen, no) | &among(chosen, yes))
        });
        Self { values, rows: self.rows, nulls, bounds: UNBOUNDED }
    }
}

/// The result of each step, or `None` for those that were given up and those that use them.
/// `operand` gives the words of a [`Step::Operand`].
pub fn calculate(
    steps: &[Step],
    rows: usize,
    mut operand: impl FnMut(usize) -> Option<Words>,
) -> Vec<Option<Words>> {
    let mut results: Vec<Option<Words>> = Vec::with_capacity(steps.len());
    for step in steps {
        let result = match *step {
            Step::Operand(position) => operand(position),
            _ if step.arguments().iter().any(|&earlier| results[earlier].is_none()) => None,
            _ => take(step, rows, |earlier| results[earlier].as_ref().expect("it was checked")),
        };
        results.push(result);
    }
    results
}

fn take<'a>(step: &Step, rows: usize, of: impl Fn(usize) -> &'a Words) -> Option<Words> {
    let bounds = step.bounds(|earlier| of(earlier).bounds).or_else(|| {
        // Bounds that were derived can be far wider than the words are.
        step.bounds(|earlier| of(earlier).measured_bounds())
    })?;
    let words = match *step {
        Step::Operand(_) => unreachable!("the caller has the operands"),
        Step::Constant(word) => Words::constant(word, rows),
        Step::Integer(a, operator, b) => integers(of(a), operator, of(b))?,
        Step::Float(a, operator, b) => floats(of(a), operator, of(b)),
        Step::FloorDivide(a, by) => of(a).map(|value| value.div_euclid(by)),
        Step::Within(a, ..) => of(a).clone(),
        Step::Unary(function, a) => unary(function, of(a))?,
        Step::Compare(a, comparison, b) => match comparison {
            Comparison::Equal => of(a).zip(of(b), |a, b| (a == b).into()),
            Comparison::NotEqual => of(a).zip(of(b), |a, b| (a != b).into()),
            Comparison::Less => of(a).zip(of(b), |a, b| (a < b).into()),
            Comparison::LessOrEqual => of(a).zip(of(b), |a, b| (a <= b).into()),
        },
        Step::And(a, b) => Words::of_truths(&and_kleene(&of(a).truths(), &of(b).truths()).ok()?),
        Step::Or(a, b) => Words::of_truths(&or_kleene(&of(a).truths(), &of(b).truths()).ok()?),
        Step::IsNull(a) => match &of(a).nulls {
            Some(valid) => Words::of_truths(&BooleanArray::new(!valid.inner(), None)),
            None => Words::constant(Some(0), rows),
        },
        Step::If(condition, yes, no) => of(condition).choose(of(yes), of(no)),
        Step::Chain(a, b) => of(a).zip(of(b), |a, b| chain(a as u64, b as u64) as i64),
        Step::InSieve(a, ref sieve) => {
            let mut bits = vec![0; rows.div_ceil(64)];
            sieve.test(&of(a).values(), |member| member, &mut bits);
            let passed = RowMask::from_words(bits, rows).into_bitmap();
            Words::of_truths(&BooleanArray::new(passed, of(a).nulls.clone()))
        }
    };
    Some(Words { bounds, ..words })
}

/// The bounds have ruled out overflow, but the words of NULLs can still wrap.
fn integers(a: &Words, operator: Arithmetic, b: &Words) -> Option<Words> {
    let is_narrow = |(low, high): Bounds| low > i32::MIN.into() && high <= i32::MAX.into();
    let are_narrow = is_narrow(a.bounds) && is_narrow(b.bounds);
    let divides = matches!(operator, Arithmetic::Divide | Arithmetic::Remainder);
    if divides && (b.bounds.0..=b.bounds.1).contains(&0) && b.any(|divisor| divisor == 0) {
        return None;
    }
    Some(match operator {
        Arithmetic::Add => a.zip(b, i64::wrapping_add),
        Arithmetic::Subtract => a.zip(b, i64::wrapping_sub),
        // Vector units multiply 32-bit halves, so this takes a third of the instructions.
        Arithmetic::Multiply if are_narrow => {
            a.zip(b, |a, b| i64::from(a as i32) * i64::from(b as i32))
        }
        Arithmetic::Multiply => a.zip(b, i64::wrapping_mul),
        // Vector units divide only floats, which is exact for such small numbers.
        Arithmetic::Divide if are_narrow => a.zip(b, narrow_quotient),
        Arithmetic::Remainder if are_narrow => {
            a.zip(b, |a, b| a.wrapping_sub(narrow_quotient(a, b).wrapping_mul(b)))
        }
        Arithmetic::Divide => a.zip(b, |a, b| a.checked_div(b).unwrap_or(0)),
        Arithmetic::Remainder => a.zip(b, |a, b| a.checked_rem(b).unwrap_or(0)),
    })
}

#[inline(always)]
fn narrow_quotient(a: i64, b: i64) -> i64 {
    // A sum with this has the integer in its low bits. Unlike a cast, that has no cases to check.
    const LOW_BITS: f64 = (3u64 << 51) as f64;
    let quotient = (f64::from(a as i32) / f64::from(b as i32)).trunc();
    ((quotient + LOW_BITS).to_bits() as i32).into()
}

fn floats(a: &Words, operator: Arithmetic, b: &Words) -> Words {
    match operator {
        Arithmetic::Add => a.zip(b, |a, b| word(float(a) + float(b))),
        Arithmetic::Subtract => a.zip(b, |a, b| word(float(a) - float(b))),
        Arithmetic::Multiply => a.zip(b, |a, b| word(float(a) * float(b))),
        Arithmetic::Divide => a.zip(b, |a, b| word(float(a) / float(b))),
        Arithmetic::Remainder => a.zip(b, |a, b| word(float(a) % float(b))),
    }
}

fn unary(function: Unary, a: &Words) -> Option<Words> {
    let is_too_large = |value| float(value).is_nan() || float(value).abs() >= (1i64 << 62) as f64;
    Some(match function {
        Unary::ToFloat => a.map(|value| word(value as f64)),
        Unary::ToInteger if a.any(is_too_large) => return None,
        Unary::ToInteger => a.map(|value| float(value) as i64),
        Unary::ToSingle => a.map(|value| word((float(value) as f32).into())),
        Unary::FloatKey => a.map(|value| float_key(value as u64, 8)),
        Unary::TotalOrder => a.map(total_order),
        Unary::Year => a.map(|days| civil_date(days)[0]),
        Unary::Month => a.map(|days| civil_date(days)[1]),
        Unary::Day => a.map(|days| civil_date(days)[2]),
    })
}

/// See [`Unary::TotalOrder`].
#[inline(always)]
pub fn total_order(word: i64) -> i64 {
    word ^ ((word >> 63) as u64 >> 1) as i64
}
