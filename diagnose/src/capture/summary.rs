//! What a whole capture held, and what to tell its owner about that.

use super::item::CaptureError;
use crate::output::text;

/// The counts of one capture.
#[derive(Debug, Default)]
pub struct Summary {
    pub(crate) frames: u64,
    /// Broken ones included.
    pub(crate) messages: u64,
    pub(crate) data_packets: u64,
    pub(crate) datagrams: u64,
    pub(crate) congestion_notifications: u64,
    /// Whether another file that is read with it has CM messages.
    pub(crate) has_companion: bool,
    pub(crate) has_iwarp: bool,
    /// The first few parts of a hex dump that could not be read, in words, and how many there were.
    pub(crate) unread: Vec<String>,
    pub(crate) unread_count: u64,
    pub(crate) cut_short: bool,
    /// The frames that may have been CM messages before the snap length cut them.
    pub(crate) snapped: u64,
    pub(crate) snap_len: Option<usize>,
    pub(crate) unknown_link_type: Option<u32>,
}

impl Summary {
    /// What was left unread or is missing, in sentences that begin with the capture's `name`. It
    /// fails if the way of capturing left no message that could be read.
    pub fn warnings(&self, name: &str, udp_port: u16) -> Result<Vec<String>, CaptureError> {
        let snapped = self.snap_len.map(|snap_len| {
            let frames = text::count(self.snapped, "frame");
            format!("a snap length of {snap_len} bytes cut {frames} of a CM message's size: capture again with `-s 0`")
        });
        let unknown = self.unknown_link_type.map(|link_type| {
            format!("link type {link_type} is not supported: capture Ethernet, Linux cooked, raw IP or InfiniBand")
        });
        let mut causes: Vec<_> = snapped.into_iter().chain(unknown).collect();
        let is_empty = self.messages == 0 && !self.has_companion;
        if is_empty && !causes.is_empty() {
            return Err(CaptureError::Invalid(causes.join("; ")));
        }
        causes.extend(self.unread.iter().cloned());
        if let more @ 1.. = self.unread_count - self.unread.len() as u64 {
            causes.push(format!("{more} more parts could not be read either"));
        }
        let cut = self.cut_short.then(|| {
            format!("{name} is cut short, after {}", text::count(self.frames, "whole frame"))
        });
        let empty = is_empty.then(|| {
            format!(
                "{name} has no CM traffic in its {}: {}",
                text::count(self.frames, "frame"),
                self.why_empty(udp_port)
            )
        });
        Ok(cut
            .into_iter()
            .chain(causes.iter().map(|cause| format!("{name}: {cause}")))
            .chain(empty)
            .collect())
    }

    fn why_empty(&self, udp_port: u16) -> String {
        match self.data_packets {
            _ if self.has_iwarp => {
                "it has iWARP, which connects over TCP and has no such CM".into()
            }
            0 if self.congestion_notifications > 0 => format!(
                "it has {} (CNP), so it began after the connect",
                text::count(self.congestion_notifications, "congestion notification")
            ),
            0 if self.datagrams > 0 => format!(
                "it has {} of UD QPs, which need no connection",
                text::count(self.datagrams, "RDMA datagram")
            ),
            0 => format!(
                "capture UDP port {udp_port} from before the connect. Hardware RoCE bypasses the network \
                 device, so capture on the RDMA device, with `tcpdump -i mlx5_0` or `ibdump`"
            ),
            data => format!(
                "it has {}, so it began after the connect, or the QPs were connected without a CM",
                text::count(data, "RDMA data packet")
            ),
        }
    }
}
