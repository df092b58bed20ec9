//! LZ4_RAW on the device.

use super::*;

const LZ4: Codec = Codec::Lz4Raw;

/// Appends a sequence. The last of a block has no offset and match length.
fn sequence(out: &mut Vec<u8>, literals: &[u8], copy: Option<(u16, usize)>) {
    fn rest_of(out: &mut Vec<u8>, len: usize) {
        if let Some(rest) = len.checked_sub(15) {
            out.extend(iter::repeat_n(255, rest / 255));
            out.push((rest % 255) as u8);
        }
    }
    let match_code = copy.map_or(0, |(_, len)| len - 4);
    out.push((literals.len().min(15) * 16 + match_code.min(15)) as u8);
    rest_of(out, literals.len());
    out.extend(literals);
    if let Some((offset, _)) = copy {
        out.extend(offset.to_le_bytes());
        rest_of(out, match_code);
    }
}

#[test]
fn agrees_with_the_crate() {
    agrees_on_every_shape_and_size(LZ4);
}

#[test]
fn decodes_every_form_of_length() {
    const CODES: [usize; 9] = [0, 1, 14, 15, 16, 269, 270, 525, 15 + 255 * 32];
    let rng = &mut Rng::with_seed(8);
    let cases = CODES.map(|literals| {
        let mut stored = Vec::new();
        sequence(&mut stored, &noise(rng, 300), Some((300, 4)));
        for code in CODES {
            let copy = (rng.u16(1..=300), code + 4);
            sequence(&mut stored, &noise(rng, literals), Some(copy));
        }
        sequence(&mut stored, &noise(rng, literals), None);
        Case::built(LZ4, stored)
    });
    Device::new().assert_decodes(LZ4, &cases);
}

#[test]
fn names_each_fault() {
    let mut device = Device::new();
    device.assert_refuses(LZ4, b"\x10a\x00\x00\x00", 5, "a match starts outside");
    device.assert_refuses(LZ4, b"\x10a\x02\x00\x00", 5, "a match starts outside");
    device.assert_refuses(LZ4, b"\x10a\x01\x00", 5, "cut short");
    device.assert_refuses(LZ4, &[0xff; 2000], 5, "cut short");
    device.assert_refuses(LZ4, b"", 5, "cut short");
}

#[test]
fn damage_gives_an_error_or_the_same_bytes() {
    survives_damage(LZ4, &small_cases(LZ4), 1000);
}

#[test]
fn the_lanes_share_the_work() {
    let Some(stats) = statistics("lz4::the_lanes_share_the_work", |device| {
        let rng = &mut Rng::with_seed(9);
        let cases = SHAPES.map(|shape| Case::compressed(LZ4, shape(rng, 32 * KIB)));
        device.assert_decodes(LZ4, &cases);
    }) else {
        return;
    };
    assert_spread(&stats, "lz4_decode", 0.8, 35_000);
}
