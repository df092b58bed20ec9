//! The three FSE tables of a block's sequences (RFC 8878, 3.1.1.3.2 and 4.1).
//!
//! A sequence is six bit fields: three for its values, then three for the next states. Where each
//! starts depends on all three current states. So each state holds its share of three *places*,
//! 16 bits each, and adding the shares up gives all three at once. A place is what `bextr` takes:
//! a byte for the field's lowest bit in a word that ends where the sequence starts, and one for
//! its width.

use super::load;

/// The most states that a table has.
const STATES: usize = 512;
const CODES: usize = 64;

/// The tables, in the order of their values in a sequence.
pub(super) const OFFSETS: usize = 0;
pub(super) const MATCHES: usize = 1;
pub(super) const LITERALS: usize = 2;
/// The order of their descriptions, and of their first states.
pub(super) const AS_DESCRIBED: [usize; 3] = [LITERALS, OFFSETS, MATCHES];

/// A one in each place's first byte.
const STARTS: u64 = 0x0001_0001_0001;

/// What is particular to offsets, match lengths or literal lengths.
struct Kind {
    most_log: u32,
    /// The value of code 0, how many codes have one value each, and the others' extra bits.
    codes: (u64, usize, &'static [u8]),
    /// The predefined distribution, and the logarithm of its total.
    usual: (&'static [i16], u32),
}

/// Offsets stop short of the format's 4 GiB, since a page has under 2.
#[rustfmt::skip]
const KINDS: [Kind; 3] = [
    Kind {
        most_log: 8,
        codes: (1, 1, &[
            1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24,
            25, 26, 27, 28, 29, 30,
        ]),
        usual: (&[
            1, 1, 1, 1, 1, 1, 2, 2, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1,
            -1,
        ], 5),
    },
    Kind {
        most_log: 9,
        codes: (3, 32, &[1, 1, 1, 1, 2, 2, 3, 3, 4, 4, 5, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16]),
        usual: (&[
            1, 4, 3, 2, 2, 2, 2, 2, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1,
            1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1, -1, -1,
        ], 6),
    },
    Kind {
        most_log: 9,
        codes: (0, 16, &[1, 1, 1, 1, 2, 2, 3, 3, 4, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16]),
        usual: (&[
            4, 3, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 1, 1, 1, 2, 2, 2, 2, 2, 2, 2, 2, 2, 3, 2, 1, 1,
            1, 1, 1, -1, -1, -1, -1,
        ], 6),
    },
];

/// A frame's current tables.
pub(super) struct Tables(pub [Table; 3]);

impl Tables {
    pub fn new() -> Self {
        Self([OFFSETS, MATCHES, LITERALS].map(Table::new))
    }

    /// Makes ready for another frame.
    pub fn forget(&mut self) {
        self.0.iter_mut().for_each(|table| table.log = None);
    }

    /// Takes a block's modes and descriptions off the front of `src`.
    #[inline(always)]
    pub fn read(&mut self, src: &mut &[u8]) -> Option<()> {
        let modes = *src.split_off_first().filter(|modes| *modes & 3 == 0)?;
        for (kind, shift) in AS_DESCRIBED.into_iter().zip([6, 4, 2]) {
            self.0[kind].read(modes >> shift & 3, src)?;
        }
        Some(())
    }
}

/// A decoding table. Every state that it leads to is one of its own.
#[repr(C, align(64))]
pub(super) struct Table {
    /// By state: its share of the places of the next states' bits.
    pub state_shares: [u64; STATES],
    /// By state: what those bits are added to.
    pub state_bases: [u32; STATES],
    pub codes: [u8; STATES],
    /// By code: its share of the places of the values' bits, and what its own are added to.
    pub value_shares: [u64; CODES],
    pub value_bases: [u64; CODES],
    /// Of the number of states, once there are any.
    pub log: Option<u32>,
    /// By code: how many bits its value has.
    pub value_bits: [u8; CODES],
    kind: usize,
}

impl Table {
    fn new(kind: usize) -> Self {
        let mut table = Self {
            state_shares: [0; STATES],
            state_bases: [0; STATES],
            codes: [0; STATES],
            value_shares: [0; CODES],
            value_bases: [0; CODES],
            log: None,
            value_bits: [0; CODES],
            kind,
        };
        let (mut base, direct, extra) = KINDS[kind].codes;
        for (code, &bits) in std::iter::repeat_n(&0, direct).chain(extra).enumerate() {
            // A field moves its own start, and those of the fields after it.
            let moved = STARTS >> (16 * kind) << (16 * kind);
            let share = (256u64 << (16 * kind)).wrapping_sub(moved).wrapping_mul(bits.into());
            table.value_shares[code] = share.wrapping_add(64 << (16 * kind));
            (table.value_bases[code], table.value_bits[code]) = (base, bits);
            base += 1 << bits;
        }
        table
    }

    /// How many bits lead from `state` to the next.
    pub fn state_bits(&self, state: usize) -> u8 {
        // A share of a start can be negative, and would borrow from the width after it.
        let own = self.state_shares[state].wrapping_add(128 * STARTS) >> (16 * self.kind);
        (own >> 8) as u8
    }

    /// Takes the description that `mode` calls for off the front of `src`.
    #[inline(always)]
    fn read(&mut self, mode: u8, src: &mut &[u8]) -> Option<()> {
        const PREDEFINED: u8 = 0;
        const ONE_CODE: u8 = 1;
        const DESCRIBED: u8 = 2;
        let Kind { most_log, codes: (_, direct, extra), usual } = KINDS[self.kind];
        let mut all = [0; CODES];
        let counts = &mut all[..direct + extra.len()];
        let log = match mode {
            PREDEFINED => {
                counts[..usual.0.len()].copy_from_slice(usual.0);
                usual.1
            }
            ONE_CODE => {
                *counts.get_mut(usize::from(*src.split_off_first()?))? = 1;
                0
            }
            DESCRIBED => read_counts(src, most_log, counts)?,
            _ => return self.log.map(drop),
        };
        self.spread(&all, 1 << log);
        self.link(&all, log);
        self.log = Some(log);
        Some(())
    }

    /// Gives each state its code. The counts add up to `size`, with -1 as 1.
    #[inline(always)]
    fn spread(&mut self, counts: &[i16; CODES], size: usize) {
        let (mut sorted, mut len, mut common) = ([0; STATES + 32], 0, size);
        for (code, &count) in counts.iter().enumerate().filter(|(_, count)| **count != 0) {
            if count < 0 {
                common -= 1;
                self.codes[common] = code as u8;
                continue;
            }
            // Most counts are small, and a fixed length needs no call.
            sorted[len..][..32].fill(code as u8);
            if count > 32 {
                sorted[len..][..count as usize].fill(code as u8);
            }
            len += count as usize;
        }
        let (stride, mut state) = (size / 2 + size / 8 + 3, 0);
        for &code in &sorted[..len] {
            while state >= common {
                state = (state + stride) & (size - 1);
            }
            self.codes[state % STATES] = code;
            state = (state + stride) & (size - 1);
        }
    }

    /// Gives each state the way to the next.
    #[inline(always)]
    fn link(&mut self, counts: &[i16; CODES], log: u32) {
        // The states' bits come in the opposite order to the values', and after them all.
        let own = 16 * self.kind;
        let per_bit = (256u64 << own).wrapping_sub(STARTS >> (32 - own));
        let mut numbers = counts.map(|count| u32::from(count.unsigned_abs()));
        let by_code =
            self.value_bits.map(|bits| (64u64 << own).wrapping_sub(STARTS * u64::from(bits)));
        for state in 0..STATES.min(1 << log) {
            let code = usize::from(self.codes[state]) % CODES;
            let number = numbers[code];
            numbers[code] += 1;
            let bits = number.leading_zeros() + log - 31;
            self.state_shares[state] =
                by_code[code].wrapping_add(per_bit.wrapping_mul(bits.into()));
            self.state_bases[state] = (number << bits) - (1 << log);
        }
    }
}

/// Reads a distribution into `counts`, and returns the logarithm of its total.
fn read_counts(src: &mut &[u8], most_log: u32, counts: &mut [i16]) -> Option<u32> {
    let peek = |bit: usize, width: u32| {
        u32::from_le_bytes(load(src, bit / 8)) >> (bit % 8) & ((1 << width) - 1)
    };
    let log = Some(peek(0, 4) + 5).filter(|&log| log <= most_log)?;
    let (mut bit, mut code, mut left) = (4, 0, 1u32 << log);
    while left > 0 {
        // The values 0 to `left + 1` share `width` bits, and the `spare` lowest need one fewer.
        let width = (left + 1).ilog2() + 1;
        let spare = (1 << width) - (left + 2);
        let (long, short) = (peek(bit, width), peek(bit, width - 1));
        let value = if short < spare || long == short { short } else { long - spare };
        bit += width as usize - usize::from(short < spare);
        *counts.get_mut(code)? = value as i16 - 1;
        code += 1;
        left -= value.abs_diff(1);
        let mut zeros = 3;
        while value == 1 && zeros == 3 {
            zeros = peek(bit, 2);
            (bit, code) = (bit + 2, code + zeros as usize);
        }
    }
    src.split_off(..bit.div_ceil(8))?;
    Some(log)
}
