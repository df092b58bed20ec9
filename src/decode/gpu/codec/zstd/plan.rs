//! Turns the headers of zstd pages into the kernels' tables.
//!
//! Each `#[repr(C)]` struct has a twin of the same name in `kernels/zstd*`, which describes its
//! fields.

use std::cmp::Reverse;

use bytemuck::{Pod, Zeroable};

use super::super::{Cause, Job};
use super::headers::{BlockHeaders, Bytes, Coding, FrameHeader};

/// The fewest bytes that a sequence makes.
const MIN_MATCH: u32 = 3;
/// The scratch space for one decoded sequence.
const RECORD_BYTES: usize = 8;
/// The length of a frame that does not state one.
const ANY_LEN: u32 = u32::MAX;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct ZstdPage {
    job: Job,
    frame_count: u32,
    cause: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Frame {
    first_block: u32,
    block_count: u32,
    largest_block: u32,
    len: u32,
    has_checksum: u32,
    checksum: u32,
    page: u32,
    /// Zeros, for the kernels to fill in.
    outcome: [u32; 3],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct ZstdBlock {
    literals: u64,
    records: u64,
    literal_count: u32,
    sequence_count: u32,
    /// Zeros, for the kernels to fill in.
    outcome: [u32; 6],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Literals {
    tree: u64,
    src: u64,
    tree_len: u32,
    src_len: u32,
    block: u32,
    streams: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Section {
    src: u64,
    len: u32,
    block: u32,
    described_before: [u32; 3],
    unused: u32,
}

const _: () = assert!(size_of::<ZstdPage>() == 40 && size_of::<Frame>() == 40);
const _: () = assert!(size_of::<ZstdBlock>() == 48);
const _: () = assert!(size_of::<Literals>() == 32 && size_of::<Section>() == 32);

/// Where the entropy tables are that a block may reuse from the earlier ones of its frame.
#[derive(Default)]
struct Reusable<'a> {
    tree: Option<Bytes<'a>>,
    /// For each of the three sequence tables, the address of the section that describes it.
    sections: [Option<u64>; 3],
}

/// The tables for one call.
#[derive(Default)]
pub(super) struct Plan {
    pub pages: Vec<ZstdPage>,
    pub frames: Vec<Frame>,
    pub blocks: Vec<ZstdBlock>,
    pub literals: Vec<Literals>,
    pub sections: Vec<Section>,
}

impl Plan {
    pub fn of(pages: &[(Job, &[u8])]) -> Self {
        let mut plan = Self::default();
        for &(job, host) in pages {
            plan.add_page(job, host);
        }
        // Long work starts first, and the chains that share a warp end at about the same time.
        let Self { blocks, literals, sections, .. } = &mut plan;
        literals.sort_by_key(|coded| Reverse(coded.src_len));
        sections.sort_by_key(|section| Reverse(blocks[section.block as usize].sequence_count));
        plan
    }

    pub fn has_checksums(&self) -> bool {
        self.frames.iter().any(|frame| frame.has_checksum != 0)
    }

    /// The room for all decoded sequences and literals.
    pub fn scratch_len(&self) -> usize {
        let block = |index: u32| &self.blocks[index as usize];
        let records = self.sections.iter().map(|s| block(s.block).sequence_count as usize);
        let literals = self.literals.iter().map(|l| block(l.block).literal_count as usize);
        records.sum::<usize>() * RECORD_BYTES + literals.sum::<usize>()
    }

    /// Gives each block its share of the [`Self::scratch_len`] bytes at `address`.
    pub fn place(&mut self, mut address: u64) {
        // Records come first, because they must be aligned.
        for section in &self.sections {
            let block = &mut self.blocks[section.block as usize];
            block.records = address;
            address += u64::from(block.sequence_count) * RECORD_BYTES as u64;
        }
        for coded in &self.literals {
            let block = &mut self.blocks[coded.block as usize];
            block.literals = address;
            address += u64::from(block.literal_count);
        }
    }

    fn add_page(&mut self, job: Job, host: &[u8]) {
        let (frames, blocks) = (self.frames.len(), self.blocks.len());
        let (literals, sections) = (self.literals.len(), self.sections.len());
        let fault = self.add_frames(&job, host).err();
        if fault.is_some() {
            self.frames.truncate(frames);
            self.blocks.truncate(blocks);
            self.literals.truncate(literals);
            self.sections.truncate(sections);
        }
        self.pages.push(ZstdPage {
            job: Job { slot: frames as u32, ..job },
            frame_count: (self.frames.len() - frames) as u32,
            cause: fault.map_or(0, |cause| cause as u32),
        });
    }

    fn add_frames(&mut self, job: &Job, host: &[u8]) -> Result<(), Cause> {
        let mut page = Bytes { host, address: job.src };
        // The output that is left if each block so far makes the least it can. Counting it down
        // keeps a corrupt page from claiming more scratch space than a sound one could.
        let mut room = job.dst_len;
        while page.len() > 0 {
            let Some(header) = FrameHeader::read(&mut page)? else { continue };
            let len = match header.content_len {
                Some(len) if len > room.into() => return Err(Cause::WrongLength),
                Some(len) => len as u32,
                None => ANY_LEN,
            };
            let first_block = self.blocks.len() as u32;
            let mut reusable = Reusable::default();
            loop {
                let block = BlockHeaders::read(&mut page, &header)?;
                let least = block.literal_count + MIN_MATCH * block.sequence_count;
                if least > header.largest_block {
                    return Err(Cause::BadBlock);
                }
                room = room.checked_sub(least).ok_or(Cause::WrongLength)?;
                // An empty Huffman section still has a tree and streams to be checked.
                if least > 0 || matches!(block.coding, Coding::Huffman { .. }) {
                    self.add_block(&block, &mut reusable)?;
                }
                if block.is_last {
                    break;
                }
            }
            self.frames.push(Frame {
                first_block,
                block_count: self.blocks.len() as u32 - first_block,
                largest_block: header.largest_block,
                len,
                has_checksum: header.has_checksum.into(),
                checksum: if header.has_checksum { page.field(4)? as u32 } else { 0 },
                page: job.page,
                outcome: [0; 3],
            });
        }
        Ok(())
    }

    fn add_block<'a>(
        &mut self,
        headers: &BlockHeaders<'a>,
        reusable: &mut Reusable<'a>,
    ) -> Result<(), Cause> {
        let &BlockHeaders { literals, literal_count, sequences, sequence_count, .. } = headers;
        let block = self.blocks.len() as u32;
        // Raw literals are read where they are. `place` gives the others an address.
        self.blocks.push(ZstdBlock {
            literals: literals.address,
            literal_count,
            sequence_count,
            ..ZstdBlock::zeroed()
        });

        let run = Literals {
            src: literals.address,
            src_len: literals.len(),
            block,
            ..Literals::zeroed()
        };
        match headers.coding {
            Coding::Raw => {}
            Coding::Run => self.literals.push(run),
            Coding::Huffman { tree, streams } => {
                reusable.tree = tree.or(reusable.tree);
                let tree = reusable.tree.ok_or(Cause::BadLiterals)?;
                let (tree, tree_len) = (tree.address, tree.len());
                self.literals.push(Literals { tree, tree_len, streams, ..run });
            }
        }

        if sequence_count > 0 {
            let (src, len) = (sequences.address, sequences.len());
            let mut described_before = [0; 3];
            for (field, is_repeated) in headers.repeats_tables().into_iter().enumerate() {
                if is_repeated {
                    let earlier = reusable.sections[field].ok_or(Cause::BadSequences)?;
                    described_before[field] = (src - earlier) as u32;
                } else {
                    reusable.sections[field] = Some(src);
                }
            }
            self.sections.push(Section { src, len, block, described_before, unused: 0 });
        }
        Ok(())
    }
}
