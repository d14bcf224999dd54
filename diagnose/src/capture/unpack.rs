//! Compressed files. The decoder keeps a window of past output, whose size the file names.

use std::io::{self, BufRead, Read};

use flate2::bufread::GzDecoder;
use lzma_rust2::XzReader;
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

/// The largest window of xz, in KiB. zstd's decoder has the same limit, as the `zstd` command does.
const MAX_WINDOW_KIB: u32 = 129 << 10;
const TOO_LARGE: &str =
    "it is compressed with a window of over 128 MiB: unpack it first, or pipe it in";

type Input<'a> = Box<dyn BufRead + 'a>;

/// What `input` holds, if `magic` says that it is compressed.
pub(super) fn unpack<'a>(magic: &[u8], input: Input<'a>) -> Result<Box<dyn Read + 'a>, Input<'a>> {
    Ok(match magic {
        [0x1f, 0x8b, ..] => Box::new(Members { member: Member::Next(input), is_gzip: true }),
        // The second is a frame to be skipped, with which pzstd begins.
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
            Box::new(Members { member: Member::Next(input), is_gzip: false })
        }
        b"\xfd7zX" => Box::new(Xz(XzReader::new_mem_limit(input, true, MAX_WINDOW_KIB))),
        _ => return Err(input),
    })
}

struct Xz<'a>(XzReader<Input<'a>>);

impl Read for Xz<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| match error.kind() {
            io::ErrorKind::OutOfMemory => io::Error::other(TOO_LARGE),
            _ => error,
        })
    }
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
    Zstd(Box<Zstd<'a>>),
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
                Member::Zstd(member) => member.input,
                Member::Next(input) => input,
                Member::Ended => return Ok(0),
            };
            while input.fill_buf()?.first() == Some(&0) {
                input.consume(1);
            }
            self.member = match (input.fill_buf()?.is_empty(), self.is_gzip) {
                (true, _) => Member::Ended,
                (_, true) => Member::Gzip(GzDecoder::new(input).into()),
                (_, false) => next_zstd(input)?,
            };
        }
    }
}

/// Begins the zstd frame at the start of `input`, or passes over one that holds no data.
fn next_zstd(input: Input<'_>) -> io::Result<Member<'_>> {
    let mut frame = Zstd { input, decoder: FrameDecoder::new() };
    match frame.decoder.init(&mut frame.input) {
        Ok(()) => Ok(Member::Zstd(frame.into())),
        Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
            length,
            ..
        })) => {
            io::copy(&mut (&mut frame.input).take(length.into()), &mut io::sink())?;
            Ok(Member::Next(frame.input))
        }
        Err(FrameDecoderError::WindowSizeTooBig { .. }) => Err(io::Error::other(TOO_LARGE)),
        Err(error) => Err(io::Error::other(error)),
    }
}

struct Zstd<'a> {
    input: Input<'a>,
    decoder: FrameDecoder,
}

impl Read for Zstd<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.decoder.can_collect() == 0 && !self.decoder.is_finished() {
            let one_block = BlockDecodingStrategy::UptoBlocks(1);
            self.decoder.decode_blocks(&mut self.input, one_block).map_err(io::Error::other)?;
        }
        self.decoder.read(buffer)
    }
}
