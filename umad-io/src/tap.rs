//! Recording MADs to a pcap file.

mod native;

use std::fmt;
use std::io::{self, Write};
use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use pcap_file::DataLink;
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapTsResolution, PcapWriter};
use rdma_mad::roce::{self, Flow};
use rdma_mad::sa::Subnet;
use rdma_mad::{Datagram, Gid, Guid, Lid, MAD_LEN, Route, Unreachable};

use crate::{Deliver, Location, Stats, Transport};

/// Writes a pcap file, which Wireshark dissects with no settings.
///
/// A MAD is recorded as it was, and the packet round it is rebuilt from its route.
pub struct Recorder<W: Write> {
    file: PcapWriter<W>,
    is_native: bool,
}

impl<W: Write> Recorder<W> {
    /// Starts a file of raw IP packets on `output`: RoCEv2 between ports 4791. An InfiniBand port
    /// can only appear in it as `fe80::LID`, or as its GID if the packet named that.
    pub fn new(output: W) -> io::Result<Self> {
        Self::start(output, DataLink::RAW)
    }

    /// Starts a file of InfiniBand packets, with their LIDs, service level and P_Key.
    pub fn infiniband(output: W) -> io::Result<Self> {
        Self::start(output, DataLink::ERF)
    }

    /// Starts a file with times in nanoseconds, as a simulation has them, for whole
    /// [`packet`](Self::packet)s: Ethernet frames, or else IP packets.
    pub fn simulated(output: W, is_ethernet: bool) -> io::Result<Self> {
        let datalink = if is_ethernet { DataLink::ETHERNET } else { DataLink::RAW };
        let ts_resolution = PcapTsResolution::NanoSecond;
        Self::with_header(output, PcapHeader { datalink, ts_resolution, ..PcapHeader::default() })
    }

    fn start(output: W, datalink: DataLink) -> io::Result<Self> {
        Self::with_header(output, PcapHeader { datalink, ..PcapHeader::default() })
    }

    fn with_header(output: W, header: PcapHeader) -> io::Result<Self> {
        let file = PcapWriter::with_header(output, header).map_err(unwritable)?;
        let mut recorder = Self { file, is_native: header.datalink == DataLink::ERF };
        recorder.flush()?;
        Ok(recorder)
    }

    /// Records a MAD that we sent.
    pub fn sent(&mut self, time: SystemTime, route: &Route, mad: &[u8; MAD_LEN]) -> io::Result<()> {
        self.along(time, *route, mad)
    }

    /// Records a MAD that we received.
    pub fn received(
        &mut self,
        time: SystemTime,
        route: &Route,
        mad: &[u8; MAD_LEN],
    ) -> io::Result<()> {
        self.along(time, route.reversed(), mad)
    }

    /// Records a MAD that went from the local end of `route` to its remote end.
    fn along(&mut self, time: SystemTime, mut route: Route, mad: &[u8; MAD_LEN]) -> io::Result<()> {
        if self.is_native {
            let since_epoch = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
            return self.packet(time, &native::record(since_epoch, &route.path(), route.pkey, mad));
        }
        if !route.is_roce() && [route.local_gid, route.remote_gid].contains(&Gid::NONE) {
            let of_lid = |lid: Lid| Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, lid.get()).octets();
            [route.local_gid, route.remote_gid] =
                [route.local_lid, route.remote_lid].map(of_lid).map(Gid::new);
        }
        // A route with two IP versions cannot have been on any network.
        let Ok(flow) = Flow::along(&route, roce::PORT, roce::PORT) else { return Ok(()) };
        self.packet(time, flow.packet(mad, 0).as_bytes())
    }

    /// Records a packet of the file's own kind, as it is.
    pub fn packet(&mut self, time: SystemTime, packet: &[u8]) -> io::Result<()> {
        let time = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let record = PcapPacket::new(time, packet.len() as u32, packet).map_err(unwritable)?;
        self.file.write_packet(&record).map(drop).map_err(unwritable)
    }

    /// Flushes the output.
    pub fn flush(&mut self) -> io::Result<()> {
        self.file.flush().map_err(unwritable)
    }
}

impl<W: Write> fmt::Debug for Recorder<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recorder").finish_non_exhaustive()
    }
}

fn unwritable(error: impl std::error::Error) -> io::Error {
    let cause = error.source().map_or_else(|| error.to_string(), ToString::to_string);
    io::Error::other(format!("cannot write the capture: {cause}"))
}

/// A transport that records all that passes through another, flushed after each batch.
/// It dies if the capture cannot be written.
#[derive(Debug)]
pub struct Tap<T, W: Write> {
    inner: T,
    recorder: Arc<Mutex<Recorder<W>>>,
    /// Whether `inner` gives its own packets, so that none has to be made up.
    has_packets: bool,
}

impl<T: Transport, W: Write> Tap<T, W> {
    /// Wraps `inner`, and starts a pcap file of the kind that suits its link on `output`. Over UDP
    /// the file has the packets as they crossed the network, and those that were dropped as damaged too.
    pub fn of(mut inner: T, output: W) -> io::Result<Self> {
        let start = if inner.subnet().is_some() { Recorder::infiniband } else { Recorder::new };
        Ok(Self::sharing(inner, Arc::new(Mutex::new(start(output)?))))
    }

    /// Wraps `inner`, and records in a file that other taps write to as well.
    pub fn sharing(mut inner: T, recorder: Arc<Mutex<Recorder<W>>>) -> Self {
        let has_packets = !lock(&recorder).is_native && inner.take_packets().is_some();
        Self { inner, recorder, has_packets }
    }

    fn record_packets(&mut self) -> io::Result<()> {
        let (now, packets) = (SystemTime::now(), self.inner.take_packets().unwrap_or_default());
        let mut recorder = lock(&self.recorder);
        packets.iter().try_for_each(|packet| recorder.packet(now, packet))?;
        recorder.flush()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<T: AsFd, W: Write> AsFd for Tap<T, W> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}

impl<T: Transport, W: Write + Send> Transport for Tap<T, W> {
    fn send(&mut self, batch: &[Datagram]) -> io::Result<()> {
        let now = SystemTime::now();
        self.inner.send(batch)?;
        if self.has_packets {
            return self.record_packets();
        }
        let mut recorder = lock(&self.recorder);
        batch.iter().try_for_each(|sent| recorder.sent(now, sent.route(), sent.mad()))?;
        recorder.flush()
    }

    fn receive(&mut self, deliver: &mut Deliver<'_>) -> io::Result<usize> {
        if self.has_packets {
            let taken = self.inner.receive(deliver)?;
            return self.record_packets().map(|()| taken);
        }
        let (mut recorder, mut recorded) = (lock(&self.recorder), Ok(()));
        let taken = self.inner.receive(&mut |route, mad| {
            if recorded.is_ok() {
                recorded = recorder.received(SystemTime::now(), route, mad);
            }
            deliver(route, mad);
        })?;
        recorded.and_then(|()| recorder.flush()).map(|()| taken)
    }

    fn route(&mut self, peer: IpAddr) -> io::Result<Route> {
        self.inner.route(peer)
    }

    fn local_ip(&self) -> IpAddr {
        self.inner.local_ip()
    }

    fn serves(&self, ip: IpAddr) -> bool {
        self.inner.serves(ip)
    }

    fn ca_guid(&self) -> Option<Guid> {
        self.inner.ca_guid()
    }

    fn locate(&mut self, route: &Route) -> Option<Location> {
        self.inner.locate(route)
    }

    fn subnet(&mut self) -> Option<Subnet> {
        self.inner.subnet()
    }

    fn stats(&self) -> Stats {
        self.inner.stats()
    }

    fn poll_unreachable(&mut self) -> Option<(Route, Unreachable)> {
        self.inner.poll_unreachable()
    }

    fn wait(&self, timeout: Option<Duration>) -> io::Result<()> {
        self.inner.wait(timeout)
    }
}
