//! From the frames of any form of file to items.

use std::hash::BuildHasher;
use std::ops;
use std::time::Duration;

use foldhash::fast::FixedState;

use super::dissect::{self, Dissector, Found};
use super::item::{CaptureError, Content, Item, Sink};
use super::summary::Summary;

/// The sizes of a frame that holds one MAD, under any of the link layers.
const CM_FRAME_SIZES: ops::RangeInclusive<usize> = 290..=520;

/// One frame of a file.
pub(super) struct Record<'a> {
    pub(super) link_type: u32,
    pub(super) interface: u32,
    pub(super) time: Option<Duration>,
    pub(super) original_len: usize,
    pub(super) bytes: &'a [u8],
}

/// Counts frames, and passes on those that matter.
pub(super) struct Reader<'a, 's> {
    pub(super) dissector: &'a Dissector,
    pub(super) summary: &'a mut Summary,
    pub(super) sink: &'a mut Sink<'s>,
}

impl Reader<'_, '_> {
    pub(super) fn record(&mut self, record: &Record<'_>) -> Result<(), CaptureError> {
        self.summary.frames += 1;
        match self.dissector.frame(record.link_type, record.bytes) {
            Err(dissect::UnknownLinkType) => {
                self.summary.unknown_link_type = Some(record.link_type)
            }
            Ok(Some(found))
                if record.bytes.len() >= record.original_len
                    || !matches!(found.content, Content::Broken(_) | Content::Cut(..)) =>
            {
                let is_cooked =
                    [dissect::LINUX_COOKED, dissect::LINUX_COOKED_2].contains(&record.link_type);
                let outer = &record.bytes[..record.bytes.len().min(32)];
                let vantage = (!is_cooked)
                    .then(|| FixedState::default().hash_one((record.interface, outer)) as u32);
                return self.found(record.time, vantage, found);
            }
            Ok(_)
                if record.bytes.len() < record.original_len
                    && CM_FRAME_SIZES.contains(&record.original_len) =>
            {
                self.summary.snapped += 1;
                self.summary.snap_len = Some(record.bytes.len());
            }
            Ok(_) => {}
        }
        Ok(())
    }

    pub(super) fn found(
        &mut self,
        time: Option<Duration>,
        vantage: Option<u32>,
        found: Found<'_>,
    ) -> Result<(), CaptureError> {
        match found.content {
            Content::Data(_) => self.summary.data_packets += 1,
            Content::Datagram => self.summary.datagrams += 1,
            Content::Congestion(_) => self.summary.congestion_notifications += 1,
            Content::Icmp(_) => {}
            Content::Iwarp => self.summary.has_iwarp = true,
            _ => self.summary.messages += 1,
        }
        let Found { ends: [source, destination], link, ip_packet, content } = found;
        (self.sink)(Item {
            number: self.summary.frames,
            time,
            vantage,
            link,
            source,
            destination,
            ip_packet,
            content,
        })
        .map_err(CaptureError::Sink)
    }
}
