//! A batch of decoded tags: what a scan finds, and a plan replays.

/// The most input in which one batch's tags start.
pub(super) const BATCH: usize = 1024;
/// Bytes after the last chunk that must exist, since its literals run on.
pub(super) const MARGIN: usize = 64;
/// Tags that are worked on together.
pub(super) const GROUP: usize = 16;
/// Room for a batch's tags and their padding.
pub(super) const SLOTS: usize = BATCH / 2 + GROUP;
/// Marks a literal's length.
pub(super) const LITERAL: u8 = 0x80;
/// Added to a literal's position, so that no test for a small offset matches it.
pub(super) const LITERAL_BIAS: usize = 256;

/// The tags of one batch, padded to whole groups with empty literals.
#[repr(C, align(32))]
pub(super) struct Tags {
    pub values: [u16; SLOTS],
    pub lens: [u16; SLOTS],
    count: usize,
}

impl Tags {
    pub fn new() -> Self {
        Self { values: [0; SLOTS], lens: [0; SLOTS], count: 0 }
    }

    /// Ends the batch after the first `count` that a scan has written.
    #[inline]
    pub fn pad_after(&mut self, count: usize) {
        self.lens[count..][..GROUP].fill(u16::from_le_bytes([LITERAL; 2]));
        self.values[count..][..GROUP].fill(LITERAL_BIAS as u16);
        self.count = count;
    }

    /// Tags before the padding.
    pub fn count(&self) -> usize {
        self.count
    }

    /// Each group's lengths and values. Both bytes of a length hold it, from 0 to 64, with
    /// [`LITERAL`] set on literals. A value is a copy's offset, or the position in the batch of a
    /// literal's first tag byte plus [`LITERAL_BIAS`].
    pub fn groups(&self) -> impl Iterator<Item = (&[u16; GROUP], &[u16; GROUP])> {
        let groups = self.count.div_ceil(GROUP);
        self.lens.as_chunks().0[..groups].iter().zip(self.values.as_chunks().0)
    }
}

/// Where a scan ended.
pub(super) struct End {
    /// Bytes of the tags found.
    pub input: usize,
    /// Whether a rare tag is next.
    pub stopped: bool,
}
