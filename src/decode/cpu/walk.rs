//! Finds the byte arrays of a `PLAIN` page, each of which follows its 4-byte length.
//!
//! Each length gives the next one's place, so one walk waits for a load at every value. Several
//! walks from guessed places overlap those waits. A guess counts only once the walk from the
//! page's start has met it, so a wrong one costs time and nothing else.

use super::simd;

const WALKS: usize = 4;
/// Fewer values would not repay the guessing.
const FEWEST: usize = 512;
/// How far a guess is looked for. Values longer than this are too few for their walk to matter.
const SEARCH: usize = 512;

/// Where each of the first `count` values starts, and where the last ends. That is past the end of
/// `bytes`, which are under 4 GiB, if they do not hold so many.
pub fn offsets(bytes: &[u8], count: usize) -> Vec<u32> {
    let guessed = if count < FEWEST { Vec::new() } else { guessed_walks(bytes, count / WALKS) };
    let mut offsets = Vec::with_capacity(count + 1);
    offsets.push(0);
    let mut end = 0;
    for walk in guessed.chunks(FEWEST.max(count) / WALKS) {
        while end < walk[0] && offsets.len() <= count {
            end = next(bytes, end);
            offsets.push(end);
        }
        if let Ok(met) = walk.binary_search(&end) {
            let rest = &walk[met + 1..];
            offsets.extend(&rest[..rest.len().min(count + 1 - offsets.len())]);
            end = offsets[offsets.len() - 1];
        }
    }
    offsets.extend((offsets.len()..=count).map(|_| {
        end = next(bytes, end);
        end
    }));
    offsets
}

/// Where the value at `start` ends. Every place past the bytes is the first such.
#[inline(always)]
fn next(bytes: &[u8], start: u32) -> u32 {
    let start = start as usize;
    simd::prefetch(bytes, start + 512);
    let len = bytes.get(start..start + 4).map_or(0, bytemuck::pod_read_unaligned::<u32>);
    (start + 4 + len as usize).min(bytes.len() + 1) as u32
}

/// [`WALKS`] lists of `steps` places, one after another, from evenly spread parts of `bytes`.
fn guessed_walks(bytes: &[u8], steps: usize) -> Vec<u32> {
    let mut places: [u32; WALKS] = std::array::from_fn(|walk| {
        let from = (bytes.len() / WALKS * walk) as u32;
        let goes_on =
            |&start: &u32| (0..4).fold(start, |at, _| next(bytes, at)) <= bytes.len() as u32;
        (from..).take(SEARCH).find(goes_on).unwrap_or(from)
    });
    let mut all = vec![0; WALKS * steps];
    let mut lists = all.chunks_exact_mut(steps);
    let mut lists: [_; WALKS] = std::array::from_fn(|_| &mut lists.next().unwrap()[..steps]);
    for step in 0..steps {
        for (list, place) in lists.iter_mut().zip(&mut places) {
            list[step] = std::mem::replace(place, next(bytes, *place));
        }
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guesses_never_change_the_offsets() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..400 {
            // Zeros and small bytes look like lengths, and so mislead the guesses.
            let (greatest_byte, longest) = (rng.choice([0, 1, 255]).unwrap(), 1 << rng.u8(..8));
            let (mut bytes, mut expected) = (Vec::new(), vec![0]);
            for _ in 0..rng.usize(..2000) {
                let len = if rng.u16(..700) == 0 { rng.u32(..20_000) } else { rng.u32(..longest) };
                bytes.extend(len.to_le_bytes());
                bytes.extend((0..len).map(|_| rng.u8(..=greatest_byte)));
                expected.push(bytes.len() as u32);
            }
            let all = expected.len() - 1;
            for count in [all, rng.usize(..=all)] {
                assert_eq!(offsets(&bytes, count), expected[..=count]);
            }
            if let Some(cut) = rng.choice(0..bytes.len()) {
                assert!(offsets(&bytes[..cut], all)[all] as usize > cut);
            }
        }
    }
}
