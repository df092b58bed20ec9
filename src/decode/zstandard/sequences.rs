//! Decodes and executes a block's sequences (RFC 8878, 3.1.1.3.2 and 3.1.1.4).
//!
//! [`Reader::bursts`] takes most of them, storing whole vectors that later ones overwrite. It hands
//! those that are wide, or near an end, to the checked code.

use std::arch::x86_64::*;
use std::hint::cold_path;

use super::tables::{AS_DESCRIBED, LITERALS, MATCHES, OFFSETS, Tables};
use super::{avx2, load};

/// Sequences between two checks of the buffers' ends.
const BURST: usize = 64;
/// The literals and the match that a sequence has at most, unless it checks those ends itself.
const SHORT: (usize, usize) = (16, 32);
/// Room after the output and after the literals, for a burst and what its last store overshoots.
pub(super) const SLACK: usize = BURST * (SHORT.0 + SHORT.1) + 64;
/// The bits that a load of eight bytes is sure to have.
const WORD_BITS: usize = 57;

/// Literals, with [`SLACK`] arbitrary bytes after them.
pub(super) struct Padded<'a>(&'a [u8]);

impl<'a> Padded<'a> {
    pub fn new(buffer: &'a [u8], len: usize) -> Self {
        Self(&buffer[..len + SLACK])
    }

    pub fn left(&self) -> usize {
        self.0.len() - SLACK
    }

    pub fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        if len <= self.left() { self.0.split_off(..len) } else { None }
    }
}

/// A frame's output. What passes the end of its buffer is counted, and dropped.
pub(super) struct Output<'a> {
    bytes: &'a mut [u8],
    made: usize,
    stop: usize,
    /// The latest three offsets, and a spare lane.
    recent: __m128i,
}

impl<'a> Output<'a> {
    /// It is full with `stop` bytes, at most one of which is in the last [`SLACK`] of `bytes`.
    pub fn new(bytes: &'a mut [u8], stop: usize) -> Self {
        assert!(stop + SLACK <= bytes.len() + 1 && SLACK <= bytes.len());
        Self { bytes, made: 0, stop, recent: bytemuck::cast([1, 4, 8, 0]) }
    }

    pub fn made(&self) -> usize {
        self.made
    }

    pub fn is_full(&self) -> bool {
        self.made >= self.stop
    }

    pub fn append(&mut self, bytes: &[u8]) {
        let room = self.bytes.get_mut(self.made..).unwrap_or_default();
        let kept = bytes.len().min(room.len());
        room[..kept].copy_from_slice(&bytes[..kept]);
        self.made += bytes.len();
    }

    /// Appends `len` bytes that each repeat the one `offset` before it.
    pub fn repeat(&mut self, offset: usize, len: usize) -> Option<()> {
        let from = self.made.checked_sub(offset).filter(|_| offset > 0)?;
        let (mut to, end) = (self.made, self.bytes.len().min(self.made + len));
        while to < end {
            let piece = (to - from).min(end - to);
            self.bytes.copy_within(from..from + piece, to);
            to += piece;
        }
        self.made += len;
        Some(())
    }
}

#[derive(Clone, Copy)]
struct Sequence {
    literals: usize,
    offset: usize,
    len: usize,
}

/// Executes `count` sequences, or enough to fill `out`, from the last `size` bytes of `src`.
pub(super) fn run(
    tables: &Tables,
    src: &[u8],
    size: usize,
    count: usize,
    literals: &mut Padded,
    out: &mut Output,
) -> Option<()> {
    let marker = src[src.len() - size..].last()?.checked_ilog2()? as usize;
    let (floor, bit) = ((src.len() - size) * 8, (src.len() - 1) * 8 + marker);
    let mut reader = Reader { tables, src, floor, bit, states: [0; 3], left: count };
    for kind in AS_DESCRIBED {
        reader.states[kind] = reader.take(tables.0[kind].log? as u8)?;
    }
    assert!(*avx2::AVAILABLE);
    // SAFETY: the processor has the features.
    unsafe { reader.run(literals, out) }
}

/// Reads a block's stream of bits, which runs backward.
struct Reader<'a> {
    tables: &'a Tables,
    src: &'a [u8],
    /// The bits of `src` from `floor` to `bit` are unread.
    floor: usize,
    bit: usize,
    /// Each is within its table.
    states: [usize; 3],
    /// Sequences not yet decoded.
    left: usize,
}

impl Reader<'_> {
    #[target_feature(enable = "avx2,bmi1,bmi2")]
    fn run(&mut self, literals: &mut Padded, out: &mut Output) -> Option<()> {
        while self.left > 0 && !out.is_full() {
            let sequence = match self.bursts(literals, out)? {
                Some(unfinished) => unfinished,
                None if out.is_full() => break,
                None => self.next(&mut out.recent)?,
            };
            out.append(literals.take(sequence.literals)?);
            out.repeat(sequence.offset, sequence.len)?;
        }
        (self.bit == self.floor || self.left > 0 && self.bit > self.floor).then_some(())
    }

    fn take(&mut self, count: u8) -> Option<usize> {
        self.bit = self.bit.checked_sub(count.into()).filter(|&bit| bit >= self.floor)?;
        let word = u64::from_le_bytes(load(self.src, self.bit / 8)) >> (self.bit % 8);
        Some(word as usize & ((1 << count) - 1))
    }

    /// Decodes a sequence a field at a time.
    #[target_feature(enable = "avx2")]
    fn next(&mut self, recent: &mut __m128i) -> Option<Sequence> {
        let (tables, mut values) = (&self.tables.0, [0; 3]);
        for ((table, state), value) in tables.iter().zip(self.states).zip(&mut values) {
            let code = usize::from(table.codes[state]);
            *value = table.value_bases[code] as usize + self.take(table.value_bits[code])?;
        }
        self.left -= 1;
        if self.left > 0 {
            for kind in [LITERALS, MATCHES, OFFSETS] {
                let (table, state) = (&tables[kind], self.states[kind]);
                let bits = self.take(table.state_bits(state))?;
                self.states[kind] = table.state_bases[state] as usize + bits;
            }
        }
        Some(resolve(values, recent))
    }

    /// Executes sequences until one needs checked code, which the last always does. If that one has
    /// been decoded, it returns what is still to do of it.
    #[inline(never)]
    #[target_feature(enable = "avx2,bmi1,bmi2")]
    fn bursts(&mut self, literals: &mut Padded, out: &mut Output) -> Option<Option<Sequence>> {
        let (tables, mut states, mut recent) = (&self.tables.0, self.states, out.recent);
        // The word that ends with the first unread bit starts in byte `top / 8`.
        let Some(mut top) = self.bit.checked_sub(WORD_BITS) else {
            return Some(None);
        };
        let (src, start) = (self.src.as_ptr(), out.bytes.as_mut_ptr());
        let (mut from, mut to) = (literals.0.as_ptr(), start.wrapping_add(out.made));
        let (last_from, full) = (from.addr() + literals.left(), start.addr() + out.stop);
        let mut unfinished = None;
        // SAFETY: a burst starts with `SLACK` bytes after `from` and after `to`, which is enough for
        // its short sequences, and a longer one goes on only if it leaves as many again. No
        // sequence takes more than `WORD_BITS`, so `top` stays in `src`. States and codes come
        // from the tables, and each offset is checked.
        unsafe {
            while from.addr() <= last_from && to.addr() < full {
                let mut burst = BURST.min(self.left - 1).min(top / WORD_BITS);
                if burst == 0 {
                    break;
                }
                self.left -= burst;
                while burst > 0 {
                    let shares = of_kinds(|k| *tables[k].state_shares.get_unchecked(states[k]));
                    let places = sum(shares);
                    let spare = places as i8;
                    if spare < (64 - WORD_BITS) as i8 {
                        cold_path();
                        break;
                    }
                    let word = src.add(top / 8).cast::<u64>().read_unaligned() << (!top & 7);
                    top = top + (places & 0xff) as usize - 64;
                    let field = |places: u64, kind: usize| _bextr2_u64(word, places >> (16 * kind));
                    let codes =
                        of_kinds(|k| usize::from(*tables[k].codes.get_unchecked(states[k])));
                    states = of_kinds(|k| {
                        let base = *tables[k].state_bases.get_unchecked(states[k]);
                        base as usize + field(places, k) as usize
                    });
                    let places = sum(of_kinds(|k| *tables[k].value_shares.get_unchecked(codes[k])));
                    let values = of_kinds(|k| {
                        (*tables[k].value_bases.get_unchecked(codes[k]) + field(places, k)) as usize
                    });
                    let sequence @ Sequence { literals, offset, len } =
                        resolve(values, &mut recent);
                    burst -= 1;

                    from.copy_to_nonoverlapping(to, SHORT.0);
                    if literals > SHORT.0 {
                        cold_path();
                        if from.addr() + literals > last_from || to.addr() + literals >= full {
                            unfinished = Some(sequence);
                            break;
                        }
                        copy_forward::<32>(from, to, literals);
                    }
                    (from, to) = (from.add(literals), to.add(literals));
                    if offset.wrapping_sub(1) >= to.addr() - start.addr() {
                        cold_path();
                        return None;
                    }
                    if len <= offset.min(SHORT.1) {
                        to.sub(offset).copy_to(to, SHORT.1);
                    } else {
                        cold_path();
                        if to.addr() + len >= full {
                            unfinished = Some(Sequence { literals: 0, ..sequence });
                            break;
                        }
                        repeat(to, offset, len);
                    }
                    to = to.add(len);
                }
                self.left += burst;
                if burst > 0 || unfinished.is_some() {
                    break;
                }
            }
        }
        (self.states, self.bit) = (states, top + WORD_BITS);
        (out.recent, out.made) = (recent, to.addr() - start.addr());
        literals.take(from.addr() - literals.0.as_ptr().addr())?;
        Some(unfinished)
    }
}

/// Unlike `array::map`, this is sure to be inlined, and its closure with it.
#[inline(always)]
fn of_kinds<T>(of: impl Fn(usize) -> T) -> [T; 3] {
    [of(OFFSETS), of(MATCHES), of(LITERALS)]
}

#[inline(always)]
fn sum([a, b, c]: [u64; 3]) -> u64 {
    a.wrapping_add(b).wrapping_add(c)
}

/// Turns a coded offset into a distance, and updates the `recent` ones. Whether an offset is a
/// repeat cannot be predicted in a column of numbers, so this has no branch.
#[inline]
#[target_feature(enable = "avx2")]
fn resolve([coded, len, literals]: [usize; 3], recent: &mut __m128i) -> Sequence {
    /// For each coded offset up to 4, with and without literals: the lanes that the new recent
    /// offsets come from, where lane 3 is the coded one, and what is added to them.
    static UPDATES: [[__m128i; 2]; 10] = {
        const fn update(lanes: [i32; 3], added: i32) -> [__m128i; 2] {
            let [a, b, c] = lanes;
            // SAFETY: any 32 bytes are valid as either type.
            unsafe { std::mem::transmute([a, b, c, 0, added, 0, 0, 0]) }
        }
        let (first, second, third) =
            (update([0, 1, 2], 0), update([1, 0, 2], 0), update([2, 0, 1], 0));
        let (one_less, new) = (update([0, 0, 1], -1), update([3, 0, 1], -3));
        [new, new, first, second, second, third, third, one_less, new, new]
    };
    let [lanes, added] = UPDATES[coded.min(4) * 2 + usize::from(literals == 0)];
    let all = _mm_castsi128_ps(_mm_insert_epi32::<3>(*recent, coded as i32));
    *recent = _mm_add_epi32(_mm_castps_si128(_mm_permutevar_ps(all, lanes)), added);
    Sequence { literals, offset: _mm_cvtsi128_si32(*recent) as u32 as usize, len }
}

/// Copies `len` bytes and up to 63 more, `STEP` at a time.
///
/// # Safety
/// So many may be read at `from`, and written at `to`.
#[inline(always)]
unsafe fn copy_forward<const STEP: usize>(from: *const u8, to: *mut u8, len: usize) {
    for turn in (0..len).step_by(64) {
        for at in (0..64).step_by(STEP) {
            // SAFETY: the caller's promise.
            unsafe { from.add(turn + at).copy_to(to.add(turn + at), STEP) };
        }
        // Most copies take one turn, which unrolling would slow.
        std::hint::black_box(());
    }
}

/// Writes `len` bytes that each repeat the one `offset` before it, and up to 63 arbitrary ones.
///
/// # Safety
/// `offset` is not zero, and `to - offset..to + len + 63` may be read and written.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn repeat(to: *mut u8, offset: usize, len: usize) {
    /// By offset: the place in one period of each of 32 bytes, and how many are whole periods.
    static PERIODS: [([u8; 32], usize); 16] = {
        let (mut table, mut at) = ([([0; 32], 0); 16], 32);
        while at < 16 * 32 {
            let (offset, byte) = (at / 32, at % 32);
            table[offset].0[byte] = (byte % offset) as u8;
            table[offset].1 = 32 - 32 % offset;
            at += 1;
        }
        table
    };
    // SAFETY: the caller's promise.
    unsafe {
        let from = to.sub(offset);
        if offset >= 32 {
            return copy_forward::<32>(from, to, len);
        }
        let Some((places, whole)) = PERIODS.get(offset) else {
            return copy_forward::<16>(from, to, len);
        };
        let period = _mm256_broadcastsi128_si256(_mm_loadu_si128(from.cast()));
        let periods = _mm256_shuffle_epi8(period, _mm256_loadu_si256(places.as_ptr().cast()));
        let mut at = 0;
        while at < len {
            _mm256_storeu_si256(to.add(at).cast(), periods);
            at += whole;
        }
    }
}
