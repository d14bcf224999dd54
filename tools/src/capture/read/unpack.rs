//! Compressed files.

use std::io::{self, BufRead, Read};

use flate2::bufread::GzDecoder;
use ruzstd::decoding::{FrameDecoder, StreamingDecoder};

type Input<'a> = Box<dyn BufRead + 'a>;

/// What `input` holds, if `magic` says that it is compressed.
pub(super) fn unpack<'a>(magic: &[u8], input: Input<'a>) -> Result<Box<dyn Read + 'a>, Input<'a>> {
    Ok(match magic {
        [0x1f, 0x8b, ..] => Box::new(Members { member: Member::Next(input), is_gzip: true }),
        [0x28, 0xb5, 0x2f, 0xfd] => {
            Box::new(Members { member: Member::Next(input), is_gzip: false })
        }
        b"\xfd7zX" => Box::new(lzma_rust2::XzReader::new(input, true)),
        _ => return Err(input),
    })
}

/// Streams that follow each other, with any zeros between and after them, as a tape or a block
/// device leaves.
struct Members<'a> {
    member: Member<'a>,
    is_gzip: bool,
}

enum Member<'a> {
    Next(Input<'a>),
    Gzip(Box<GzDecoder<Input<'a>>>),
    Zstd(Box<StreamingDecoder<Input<'a>, FrameDecoder>>),
    Ended,
}

impl Read for Members<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let len = match &mut self.member {
                Member::Gzip(member) => member.read(buffer)?,
                Member::Zstd(member) => member.read(buffer)?,
                Member::Next(_) => 0,
                Member::Ended => return Ok(0),
            };
            if len > 0 || buffer.is_empty() {
                return Ok(len);
            }
            let mut input = match std::mem::replace(&mut self.member, Member::Ended) {
                Member::Gzip(member) => member.into_inner(),
                Member::Zstd(member) => member.into_inner(),
                Member::Next(input) => input,
                Member::Ended => return Ok(0),
            };
            while input.fill_buf()?.first() == Some(&0) {
                input.consume(1);
            }
            self.member = match (input.fill_buf()?.is_empty(), self.is_gzip) {
                (true, _) => Member::Ended,
                (_, true) => Member::Gzip(GzDecoder::new(input).into()),
                (_, false) => {
                    Member::Zstd(StreamingDecoder::new(input).map_err(io::Error::other)?.into())
                }
            };
        }
    }
}
